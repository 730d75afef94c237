groups:
  - name: modelfs
    rules:
      - alert: ModelfsDown
        expr: up{job="modelfs"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "modelfs on {{ $labels.instance }} does not answer. See journalctl -u modelfs."

      - alert: ModelfsCallsFail
        # Loaders look for files that a repo may not have, and a refusal is not the host's fault.
        expr: increase(modelfs_errors_total{cause!~"NotFound|NoSuch.*|Denied|BadInput"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Jobs on {{ $labels.instance }} got {{ $labels.cause }}. See modelfs why PATH."

      - alert: ModelfsCorruptContent
        expr: increase(modelfs_fetch_errors_total{cause="Corrupt"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was sent wrong bytes. Check the mirror or proxy."

      - alert: ModelfsOriginFailing
        expr: rate(modelfs_fetch_errors_total{cause="Unavailable"}[5m]) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fetches on {{ $labels.instance }} keep failing. See modelfs status."

      - alert: ModelfsReadsStall
        expr: modelfs_longest_wait_seconds{stage="read"} > 60
        labels: {severity: warning}
        annotations:
          summary: "A read on {{ $labels.instance }} has waited over a minute. See modelfs status."

      - alert: ModelfsCacheHeld
        expr: modelfs_cache_reserved_bytes / modelfs_cache_limit_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} is 90% open or pinned. Unpin, or raise the limit."

      - alert: ModelfsCacheThrashing
        expr: sum without (kind) (increase(modelfs_evicted_bytes_total[6h])) > 2 * modelfs_cache_limit_bytes
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} turned over twice in 6 hours. See modelfs usage."

      - alert: ModelfsBuildsFail
        expr: increase(modelfs_build_seconds_count{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A build failed on {{ $labels.instance }}. See modelfs engine ls."

      - alert: ModelfsLogLost
        expr: increase(modelfs_telemetry_lost_total{at=~"stderr|log"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "modelfs on {{ $labels.instance }} drops log lines. Check the journal and the disk."
