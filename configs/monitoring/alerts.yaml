# Prometheus alert rules. Scrape metrics-address under a job whose name starts
# with "postern", and add this file to rule_files.
groups:
  - name: postern
    rules:
      - alert: PosternDown
        expr: up{job=~"postern.*"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: Read its log, with journalctl -u 'postern-*'.

      - alert: PosternNotReady
        expr: postern_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready."
          description: Run postern status there.

      - alert: PosternCheckFailing
        expr: postern_unhealthy_items > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.check }} check fails on {{ $labels.instance }}."
          description: Run postern status there.

      - alert: PosternCertificateExpiring
        expr: postern_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate on {{ $labels.instance }} expires within a week, or cannot be read."
          description: Run postern certificate check there. Lower this threshold if certificate-lifetime is under a month.

  - name: postern-egress
    rules:
      # A policy's refusal and a client that gave up are no faults.
      - alert: PosternConnectionsFailing
        expr: |
          sum without (route) (rate(postern_egress_connections_total{result!~"ok|policy-denied|canceled"}[5m]))
            / ignoring (result) group_left
          sum without (route, result) (rate(postern_egress_connections_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of connections from {{ $labels.instance }} fail with {{ $labels.result }}."
          description: Run postern connections, then postern explain on a target that fails.

      - alert: PosternAgentsLost
        expr: postern_tunnel_agents < 0.75 * max_over_time(postern_tunnel_agents[1h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost more than a quarter of its agents within an hour."
          description: Run postern status there, and check the path to its supervisor port.

      - alert: PosternFallingBackToDirect
        expr: rate(postern_egress_fallbacks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dials directly what it should tunnel."
          description: Its log names the node whose agent is away.

      - alert: PosternSharedNodeAddress
        expr: postern_routes_ambiguous_addresses > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Several nodes claim one address, and the API server cannot tell their kubelets apart.
          description: Run postern status. If the API server is set to prefer Hostname, drop this rule.

      - alert: PosternPolicyNotLoaded
        expr: postern_policy_state{state!="active"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Policy {{ $labels.module }} is {{ $labels.state }} on {{ $labels.instance }}."
          description: Run postern policy ls there.

      - alert: PosternPolicyFailing
        expr: rate(postern_policy_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Policy {{ $labels.module }} crashes or runs out of time on {{ $labels.instance }}."
          description: Its on-failure decides those connections. Run postern explain for the cause.

  - name: postern-datastore
    rules:
      - alert: PosternEtcdNoLeader
        expr: postern_etcd_has_leader == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "etcd on {{ $labels.instance }} has no leader, so the cluster takes no writes there."
          description: Bring a majority of the servers back, or follow docs/recovery.md.

      - alert: PosternEtcdMemberDown
        expr: postern_etcd_members{state="unhealthy"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} etcd member(s)."
          description: Run postern member ls.

      - alert: PosternEtcdAlarm
        expr: postern_etcd_alarms > 0
        labels: {severity: critical}
        annotations:
          summary: etcd has raised an alarm and may refuse writes.
          description: Run postern status.

      - alert: PosternEtcdNearQuota
        expr: postern_etcd_database_bytes / postern_etcd_quota_bytes > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "etcd on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its quota."
          description: Delete objects, or raise quota-backend-bytes in etcd-arg.

      - alert: PosternSnapshotFailed
        expr: increase(postern_snapshot_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not store a snapshot ({{ $labels.location }})."
          description: Run postern etcd-snapshot save there to see the cause.

      # Two runs of the default schedule. A new server has had no time to take one.
      - alert: PosternSnapshotOld
        expr: |
          time() - postern_snapshot_last_success_timestamp_seconds > 25 * 3600
            unless ignoring (location)
          (postern_snapshot_last_success_timestamp_seconds{location="local"} == 0 and ignoring (location) time() - process_start_time_seconds < 25 * 3600)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has stored no snapshot for a day ({{ $labels.location }})."
          description: Run postern status there, and check etcd-snapshot-schedule-cron.
