"""What was written stays as it was written."""

import codecs
import difflib
import json
import random

import pytest
import yaml

from cluster.manifest import scalars
from cluster.manifest.files import rewrite
from cluster.objects import unshared
from tests.inject.samples import inject, inject_bytes, inject_text, ours, pod_of, workload
from tests.inject.test_refusals import CLAIM, places

BY_HAND = """\
# The whole shop.
---
apiVersion: v1
kind:   ConfigMap   # spaced oddly
data: {mode: '0644', "on": no}
...
---
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
    name: 'web'   # café
    labels: &labels {app: web}
spec:
    template:
        metadata:
            labels: *labels
            annotations:
                ridealong.dev/volumes: data   # what matters
                ridealong.dev/secret: "store"

        spec:
            initContainers:
            # Runs before the app.
            -   name: migrate
                args:
                - >-
                  folded
                  text
            containers:
            - name: app
              volumeMounts:
              - {name: data, mountPath: /data}
            volumes:
            - name: key
              secret:
                  defaultMode: 0400  # octal
            - name: data
              emptyDir: {}
            hostname: |+
              kept

# The end.
"""


def removed_lines(before, after):
    changes = difflib.ndiff(before.splitlines(), after.splitlines())
    return [line[2:] for line in changes if line.startswith("- ")]


def meaning(text):
    return list(yaml.safe_load_all(text))


def test_lines_are_only_added_and_in_the_files_own_style():
    result = inject_text(BY_HAND)
    assert removed_lines(BY_HAND, result) == []
    assert meaning(result) == inject(*meaning(BY_HAND))
    assert "# Runs before the app.\n            -   name: migrate" in result
    assert "\n            - name: ridealong-state\n" in result
    assert "resources:\n                  requests:\n" in result


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text", [BY_HAND, json.dumps(workload(), indent="\t")], ids=["yaml", "json"]
)
def test_the_encoding_and_line_ends_are_kept(text, newline, mark, encoding):
    def encoded(text):
        return mark + text.replace("\n", newline).encode(encoding)

    assert inject_bytes(encoded(text)) == encoded(inject_text(text))


def test_files_joined_with_their_marks_are_all_injected():
    one, two = (yaml.safe_dump(workload(name=name)) for name in "ab")
    assert all(map(ours, meaning(inject_text(f"\ufeff{one}---\n\ufeff{two}"))))


def test_json_stays_json():
    service, expected = '{"kind":"Service"}\n', inject(workload())
    result = inject_text(service + json.dumps(workload(), indent=4) + "\n")
    assert result == service + json.dumps(expected, indent=4) + "\n"
    listed = json.loads(inject_text(json.dumps(workload(volume=CLAIM))))
    assert [item["kind"] for item in listed["items"]] == ["StatefulSet", "PersistentVolumeClaim"]


def test_a_list_is_looked_into():
    items = [{"kind": "Service"}, workload(volume=CLAIM), workload("Job")]
    assert inject({"kind": "List", "items": items})["items"] == inject(*items)


SHARED = """\
kind: List
items:
- apiVersion: batch/v1
  kind: Job
  metadata:
    name: one
    annotations: &notes
      team: shop
  spec:
    template:
      metadata:
        annotations: *notes
      spec: &pod
        terminationGracePeriodSeconds: &grace 10  # seconds
        containers: [{name: app, volumeMounts: &mounts [{name: data, mountPath: /d}]}]
        volumes: &volumes
        - name: data
- apiVersion: batch/v1
  kind: Job
  metadata: {name: two}
  spec:
    activeDeadlineSeconds: *grace
    template:
      spec:
        <<: *pod
        hostname: two
- kind: PodTemplate
  template: {spec: *pod}
- kind: Other
  spec: {<<: *pod, more: *volumes}
"""


def test_a_change_does_not_leak_through_an_anchor():
    flags = {"volumes": "data", "secret": "store"}
    result = inject_text(SHARED, **flags)
    assert meaning(result) == [inject(*meaning(SHARED), **flags)]
    assert meaning(result)[0]["items"][2:] == meaning(SHARED)[0]["items"][2:]
    assert "terminationGracePeriodSeconds: &grace 40  # seconds" in result
    assert "<<: *pod\n        hostname: two" in result


@pytest.mark.parametrize("empty", ["", " []", " ~", " null  # none yet", " !!null ''"])
def test_an_empty_list_is_filled(empty):
    text = yaml.safe_dump(workload("Pod")).replace(
        "\nspec:\n", f"\nspec:\n  initContainers:{empty}\n"
    )
    result = inject_text(text.rstrip())
    assert pod_of(meaning(result)[0]) == pod_of(inject(workload("Pod")))
    assert ("# none yet" in result) == ("# none yet" in text)


@pytest.mark.parametrize(
    ("plain", "value"),
    [("0644", 420), ("0o17", 15), ("0x1F", 31), ("1_000", 1000), ("1e3", 1000.0), ("n", False)]
    + [(text, text) for text in ("1:30", "2030-01-31", "30s", "1.2.3", "yES")],
)
def test_scalars_mean_what_they_do_to_kubernetes(plain, value):
    assert scalars.read(plain) == value


WORDS = ["a", "b c", "no", "0644", "", "x: y", "# z", "é😀", "two\nlines\n", "-", "~", "*", "\x85"]


def anything(chance, depth, made):
    roll = chance.random()
    if made and roll < 0.12:
        return chance.choice(made)  # which is written as an alias
    if depth == 0 or roll < 0.35:
        return chance.choice([*WORDS, None, True, 7, 1.5])
    items = [anything(chance, depth - 1, made) for _ in range(chance.randrange(4))]
    value = items if roll < 0.6 else dict(zip(chance.sample(WORDS[:4], 4), items, strict=False))
    made.append(value)
    return value


@pytest.mark.parametrize("seed", range(4))
def test_any_change_to_any_document_means_what_was_asked(seed):
    chance = random.Random(seed)
    for _ in range(100):
        made = []
        given = {key: anything(chance, 3, made) for key in ("one", "two", "three")}
        text = yaml.safe_dump(
            given,
            explicit_start=True,  # or some would be JSON
            default_flow_style=chance.choice([False, False, None, True]),
            default_style=chance.choice([None, None, "|", '"']),
            indent=chance.choice([2, 4]),
            line_break=chance.choice(["\n", "\r\n"]),
            width=chance.choice([20, 80]),
        )
        wanted = unshared(given)
        for _ in range(chance.randint(1, 3)):
            parent, key = chance.choice(list(places(wanted)))
            new, action = anything(chance, 2, []), chance.choice(["set", "add", "remove"])
            if action == "remove" and parent is not wanted:
                del parent[key]
            elif action == "add" and isinstance(parent, list):
                parent.insert(key + chance.randint(0, 1), new)
            else:
                parent[f"new{chance.randrange(9)}" if action == "add" else key] = new
        result = rewrite(text.encode(), lambda _, wanted=wanted: [[wanted]])
        assert yaml.safe_load(result) == wanted, text
