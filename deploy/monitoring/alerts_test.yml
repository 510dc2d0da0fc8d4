# promtool test rules alerts_test.yml. Each rule is quiet in its first case, and fires in its second.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: demur_model_info, values: 1+0x70}
      - {series: 'up{job="demur"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurDown
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: demur_model_info, values: 1+0x70}
      - {series: 'up{job="demur"}', values: 0+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurDown
        exp_alerts:
          - exp_labels: {"job": "demur", "severity": "page"}
            exp_annotations:
              action: "Read the replica's log: a refused start is one line that names its cause."
  - interval: 1m
    input_series:
      - {series: 'demur_errors_total{model="m",status="500"}', values: 3+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurFailing
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_errors_total{model="m",status="500"}', values: 0+5x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurFailing
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "page"}
            exp_annotations:
              action: "Find \"A request failed\" in the log. If it began with a new model file, roll that back."
  - interval: 1m
    input_series:
      - {series: 'demur_errors_total{model="m",status="429"}', values: 3+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurOverloaded
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_errors_total{model="m",status="429"}', values: 0+5x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurOverloaded
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "page"}
            exp_annotations:
              action: "Add replicas. If the review store is behind, give the database faster disks."
  - interval: 1m
    input_series:
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="0.5"}', values: 0+100x70}
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="1.0"}', values: 0+100x70}
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="+Inf"}', values: 0+100x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurSlow
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="0.5"}', values: 0+50x70}
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="1.0"}', values: 0+100x70}
      - {series: 'demur_queue_wait_seconds_bucket{model="m",le="+Inf"}', values: 0+100x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurSlow
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "warn"}
            exp_annotations:
              action: "Requests wait for their batch. Add replicas, or serve a single-pass model."
  - interval: 1m
    input_series:
      - {series: 'demur_novelty_bucket{model="m",le="0.99"}', values: 0+99x70}
      - {series: 'demur_novelty_count{model="m"}', values: 0+100x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurInputsDrifting
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_novelty_bucket{model="m",le="0.99"}', values: 0+70x70}
      - {series: 'demur_novelty_count{model="m"}', values: 0+100x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurInputsDrifting
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "warn"}
            exp_annotations:
              action: "See which inputs /review flags. Mend the feed, or correct the cases and train again."
  - interval: 1m
    input_series:
      - {series: 'demur_drift_alarm{model="m",version="new"}', values: 0+0x70}
      - {series: 'demur_drift_alarm{model="m",version="old"}', values: 1+0x70}
      - {series: 'demur_model_info{model="m",version="new"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurPromiseBroken
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_drift_alarm{model="m",version="new"}', values: 1+0x70}
      - {series: 'demur_drift_alarm{model="m",version="old"}', values: 1+0x70}
      - {series: 'demur_model_info{model="m",version="new"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurPromiseBroken
        exp_alerts:
          - exp_labels: {"model": "m", "version": "new", "severity": "page"}
            exp_annotations:
              action: "Outcomes refute the promise. /review says whether answers follow them. Train again on recent rows."
  - interval: 1m
    input_series:
      - {series: 'demur_audits{model="m",version="v",state="unanswered"}', values: 15+0x70}
      - {series: 'demur_audits{model="m",version="v",state="labelled"}', values: 100+0x70}
      - {series: 'demur_model_info{model="m",version="v"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurAuditsUnanswered
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_audits{model="m",version="v",state="unanswered"}', values: 50+0x70}
      - {series: 'demur_audits{model="m",version="v",state="labelled"}', values: 100+0x70}
      - {series: 'demur_model_info{model="m",version="v"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurAuditsUnanswered
        exp_alerts:
          - exp_labels: {"model": "m", "version": "v", "severity": "warn"}
            exp_annotations:
              action: "The live figures cannot be trusted without them. Post the real values, or lower --audit-share."
  - interval: 1m
    input_series:
      - {series: 'demur_review_oldest_seconds{model="m",kind="deferred"}', values: 0+60x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurCasesWaiting
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_review_oldest_seconds{model="m",kind="deferred"}', values: 90000+60x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurCasesWaiting
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "warn"}
            exp_annotations:
              action: "Add reviewers or lower the review budget. `demur reviews cancel` closes cases that no longer matter."
  - interval: 1m
    input_series:
      - {series: 'demur_review_store_up{job="demur"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurReviewStoreDown
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_review_store_up{job="demur"}', values: 0+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurReviewStoreDown
        exp_alerts:
          - exp_labels: {"job": "demur", "severity": "page"}
            exp_annotations:
              action: "Deferred cases get a 503. Restore the database or free its disk, and demur recovers by itself."
  - interval: 1m
    input_series:
      - {series: 'demur_model_files_refused{job="demur"}', values: 0+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurModelFileRefused
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_model_files_refused{job="demur"}', values: 1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurModelFileRefused
        exp_alerts:
          - exp_labels: {"job": "demur", "severity": "warn"}
            exp_annotations:
              action: "The old model still serves, but a restart would fail. The log says why. Replace or remove the file."
  - interval: 1m
    input_series:
      - {series: 'demur_deferred_total{model="m",reason="uncertain"}', values: 0+15x70}
      - {series: 'demur_predictions_total{model="m"}', values: 0+300x70}
      - {series: 'demur_dry_run_predictions_total{model="m"}', values: 0+200x70}
      - {series: 'demur_expected_deferred_share{model="m"}', values: 0.1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurDeferralsChanged
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'demur_deferred_total{model="m",reason="uncertain"}', values: 0+25x70}
      - {series: 'demur_predictions_total{model="m"}', values: 0+300x70}
      - {series: 'demur_dry_run_predictions_total{model="m"}', values: 0+200x70}
      - {series: 'demur_expected_deferred_share{model="m"}', values: 0.1+0x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: DemurDeferralsChanged
        exp_alerts:
          - exp_labels: {"model": "m", "severity": "warn"}
            exp_annotations:
              action: "The cases differ from the held-out ones. See which reason has moved, and send real values to learn if it matters."
