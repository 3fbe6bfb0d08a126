# Example Prometheus rules. Every process reports the system's gauges alike, hence max().
groups:
  - name: flu
    rules:
      - alert: FluBrokerUnreachable
        expr: sum(rate(flu_outages_total[2m])) > 0
        for: 3m
        annotations:
          summary: Events cannot be published. Run manage.py flu doctor.
      - alert: FluOutboxBacklog
        expr: max by (database) (flu_outbox_age_seconds) > 60
        for: 2m
        annotations:
          summary: The outbox of {{ $labels.database }} does not drain. Run manage.py flu status.
      - alert: FluTriggerProblem
        expr: max by (database) (flu_trigger_problems) > 0
        for: 15m
        annotations:
          summary: A trigger on {{ $labels.database }} does not match its model. Run flu triggers check.
      - alert: FluQueueUnserved
        expr: max by (queue) (flu_queue_workers) == 0 unless max by (queue) (flu_queue_paused) == 1
        for: 2m
        annotations:
          summary: No consumer serves {{ $labels.queue }}.
      - alert: FluQueueBehind
        expr: max by (queue) (flu_queue_lag_seconds) > 300
        for: 5m
        annotations:
          summary: Queue {{ $labels.queue }} is over five minutes behind.
      - alert: FluFailedEvents
        expr: max by (kind) (flu_failed_events) > 0
        annotations:
          summary: Some {{ $labels.kind }} events wait for an operator.
      - alert: FluReplicaDiffers
        expr: max by (model, queue) (flu_replica_differences) > 0
        annotations:
          summary: A replica behind {{ $labels.queue }} differs. flu status gives the command that repairs it.
      - alert: FluStatusUnknown
        expr: min(flu_status_up) == 0
        for: 2m
        annotations:
          summary: The status cannot be read from the database.
