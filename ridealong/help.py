"""The list of commands in `ridealong --help`."""

from typing import Any

from typer.core import TyperGroup, TyperOption

TASKS = {
    "Protect an app": ("demo", "run", "restore", "sidecar", "flush", "follow"),
    "See how it is going": ("status", "doctor", "snapshots", "names"),
    "Look into a commit": ("ls", "cat", "diff"),
    "Get data back": ("export", "rollback", "clone", "pin"),
    "Maintain a history": ("gc", "verify", "mirror", "rotate-password", "destroy"),
    "Work with Kubernetes": ("inject", "migrate", "evacuate", "controller", "csi", "witness"),
}


class CommandsByTask(TyperGroup):
    """Shows the first line of each command's docstring whole, so keep it to 59 characters."""

    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)
        for param in params:
            if isinstance(param, TyperOption) and param.name == "show_completion":
                param.help = "Print the script that does so."  # typer's own is too long
        return params

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, names in TASKS.items():
            summaries = ((name, self.commands[name].help or "") for name in names)
            with formatter.section(task):
                formatter.write_dl([(n.ljust(width), s.partition("\n")[0]) for n, s in summaries])
