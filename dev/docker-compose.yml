# NATS and etcd for one machine: docker compose -f dev/docker-compose.yml up -d
# Neither asks for credentials, so both are published on loopback only.
name: draftlane

services:
  nats:
    image: nats:2.11.4
    ports:
      - 127.0.0.1:4222:4222
    restart: unless-stopped

  etcd:
    image: quay.io/coreos/etcd:v3.6.1
    command:
      - etcd
      - --data-dir=/etcd-data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://127.0.0.1:2379
      - --auto-compaction-retention=1
    ports:
      - 127.0.0.1:2379:2379
    volumes:
      - etcd-data:/etcd-data # live policy is kept here
    restart: unless-stopped

volumes:
  etcd-data:
