# Prometheus alert rules for rankwatch. They expect a scrape job named "rankwatch".
# Replicas tell the same of each training job, hence `max by`.
groups:
  - name: rankwatch-jobs
    rules:
      - alert: TrainingJobHung
        expr: max by (job_name, team, attempt) (rankwatch_job_status{status="hung"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} is hung"
          description: >-
            {{ with printf "rankwatch_job_culprit_rank{job_name=%q,team=%q,attempt=%q}" $labels.job_name $labels.team $labels.attempt | query -}}
            Rank {{ . | first | value | printf "%.0f" }} is to blame ({{ . | first | label "kind" }}).
            {{ end }}`rankwatch status` has the evidence.
      - alert: TrainingJobFailed
        expr: max by (job_name, team, attempt) (rankwatch_job_status{status="failed"}) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} has failed"
      - alert: TrainingJobDegraded
        expr: >-
          max by (job_name, team, attempt, kind) (rankwatch_job_open_findings)
          and on (job_name, team, attempt) rankwatch_job_status{status="degraded"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} has an open {{ $labels.kind }} finding"
      - alert: TrainingJobSilent
        expr: max by (job_name, team, attempt) (rankwatch_job_open_findings{kind="silent"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Hosts of {{ $labels.job_name }} have stopped reporting"
      - alert: TrainingJobDropsEvents
        expr: max by (job_name, team, attempt) (delta(rankwatch_job_dropped_events[10m])) > 0
        labels:
          severity: info
        annotations:
          summary: "The timeline of {{ $labels.job_name }} has gaps"

  - name: rankwatch-server
    rules:
      - alert: RankwatchDown
        expr: up{job="rankwatch"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer, so a hang may go unnoticed"
      - alert: RankwatchDatabaseDown
        expr: rankwatch_database_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot read or write its database"
      - alert: RankwatchVerdictsLate
        expr: rankwatch_monitor_lag_seconds > 30 or increase(rankwatch_monitor_failures_total[5m]) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} judges jobs late or not at all"
      - alert: RankwatchWebhookFails
        expr: increase(rankwatch_webhook_given_up_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not tell the webhook of a finding"
