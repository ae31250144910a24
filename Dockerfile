# Any glibc image with Python 3.11 or later, its venv module and CA certificates will do, if it has
# apt, or else e2fsprogs and rsync.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements/run.txt requirements/
RUN python3 -m venv /builder && /builder/bin/pip install --no-deps --requirement requirements/run.txt
COPY scripts/tools.py scripts/
RUN /builder/bin/python scripts/tools.py restic

# The environment that ships has neither pip nor the build tools. pip compiles what it installs,
# which a read-only root could not do later.
COPY pyproject.toml ./
RUN python3 -m venv --without-pip /opt/ridealong \
 && python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > needs.txt \
 && /builder/bin/pip --python /opt/ridealong/bin/python install --requirement needs.txt --constraint requirements/run.txt \
 && cp --dereference .tools/bin/restic /opt/ridealong/bin/
COPY . .
RUN /builder/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel . \
 && /builder/bin/pip --python /opt/ridealong/bin/python install --no-deps /wheel/*.whl

FROM ${BASE}
# The volume type needs mkfs.ext4 and e2fsck, which Debian 13's smallest image lacks, and
# `migrate` needs rsync.
RUN (test -e /usr/sbin/mkfs.ext4 || test -e /sbin/mkfs.ext4) && command -v rsync \
 || (apt-get update && apt-get install --yes --no-install-recommends e2fsprogs rsync && rm -rf /var/lib/apt/lists/*)
# Python's own images ship without bytecode, so each start would compile the standard library.
RUN python3 -c "import compileall, re, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2, rx=re.compile('/(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo|pydoc_data|ensurepip)/'))"
COPY --from=build /opt/ridealong /opt/ridealong
ENV PATH=/opt/ridealong/bin:${PATH}
USER 65532:65532
ENTRYPOINT ["ridealong"]
