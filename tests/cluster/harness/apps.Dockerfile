# The apps that the cluster tests protect.
ARG BASE
FROM ${BASE}
RUN mkdir -p /etc/postgresql-common \
 && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      -o Dpkg::Options::=--force-confold postgresql redis-server mariadb-server-core mariadb-client-core \
      e2fsprogs mount \
 && ln -s /usr/lib/postgresql/*/bin/initdb /usr/lib/postgresql/*/bin/postgres /usr/local/bin/ \
 && useradd --uid 1000 app \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt
