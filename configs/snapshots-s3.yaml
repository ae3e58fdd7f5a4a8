# Copy each snapshot to S3. A drop-in for every server:
# /etc/postern/config.yaml.d/snapshots-s3.yaml.

etcd-s3: true
etcd-s3-endpoint: s3.example.com
etcd-s3-bucket: backups
etcd-s3-folder: postern/production

# Each server keeps this many of its own scheduled snapshots in the bucket.
etcd-s3-retention: 28

# Put the keys here and make the file owner-only, or put AWS_ACCESS_KEY_ID and
# AWS_SECRET_ACCESS_KEY in /etc/postern/environment. Without either,
# ~/.aws/credentials is read, and then the instance's role is used.
# etcd-s3-access-key: ...
# etcd-s3-secret-key: ...
