groups:
  - name: demur
    rules:
      - alert: DemurDown
        expr: up{job="demur"} == 0 or absent(demur_model_info)
        for: 2m
        labels: {severity: page}
        annotations:
          action: 'Read the replica''s log: a refused start is one line that names its cause.'
      - alert: DemurFailing
        expr: sum by (model) (rate(demur_errors_total{status="500"}[5m])) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          action: 'Find "A request failed" in the log. If it began with a new model file, roll that back.'
      - alert: DemurOverloaded
        expr: sum by (model) (rate(demur_errors_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          action: 'Add replicas. If the review store is behind, give the database faster disks.'
      - alert: DemurSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(demur_queue_wait_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warn}
        annotations:
          action: 'Requests wait for their batch. Add replicas, or serve a single-pass model.'
      - alert: DemurInputsDrifting
        expr: |-
          1 - sum by (model) (rate(demur_novelty_bucket{le="0.99"}[30m])) / sum by (model) (rate(demur_novelty_count[30m])) > 0.1
          and sum by (model) (increase(demur_novelty_count[30m])) > 100
        for: 15m
        labels: {severity: warn}
        annotations:
          action: 'See which inputs /review flags. Mend the feed, or correct the cases and train again.'
      - alert: DemurDeferralsChanged
        expr: |-
          abs(
            sum by (model) (rate(demur_deferred_total[30m]))
            / sum by (model) (rate(demur_predictions_total[30m]) - rate(demur_dry_run_predictions_total[30m]))
            - max by (model) (demur_expected_deferred_share)
          ) > 0.1
          and sum by (model) (increase(demur_predictions_total[30m]) - increase(demur_dry_run_predictions_total[30m])) > 100
        for: 15m
        labels: {severity: warn}
        annotations:
          action: 'The cases differ from the held-out ones. See which reason has moved, and send real values to learn if it matters.'
      - alert: DemurPromiseBroken
        expr: |-
          max by (model, version) (demur_drift_alarm) == 1
          and on (model, version) demur_model_info
        for: 1m
        labels: {severity: page}
        annotations:
          action: 'Outcomes refute the promise. /review says whether answers follow them. Train again on recent rows.'
      - alert: DemurAuditsUnanswered
        expr: |-
          max by (model, version) (demur_audits{state="unanswered"})
          > 0.1 * max by (model, version) (demur_audits{state="labelled"}) + 10
          and on (model, version) demur_model_info
        for: 30m
        labels: {severity: warn}
        annotations:
          action: 'The live figures cannot be trusted without them. Post the real values, or lower --audit-share.'
      - alert: DemurCasesWaiting
        expr: max by (model) (demur_review_oldest_seconds{kind="deferred"}) > 86400
        for: 15m
        labels: {severity: warn}
        annotations:
          action: 'Add reviewers or lower the review budget. `demur reviews cancel` closes cases that no longer matter.'
      - alert: DemurReviewStoreDown
        expr: demur_review_store_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          action: 'Deferred cases get a 503. Restore the database or free its disk, and demur recovers by itself.'
      - alert: DemurModelFileRefused
        expr: demur_model_files_refused > 0
        for: 2m
        labels: {severity: warn}
        annotations:
          action: 'The old model still serves, but a restart would fail. The log says why. Replace or remove the file.'
