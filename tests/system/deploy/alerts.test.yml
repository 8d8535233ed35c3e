# For `promtool test rules`. The study "done" would alert too, if it were running.
rule_files: [../../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a round stalls after ten minutes, three times its last duration, or its first timeout
    interval: 1m
    input_series:
      - {series: 'fedprompt_study_state{study="quick", state="running"}', values: 1x70}
      - {series: 'fedprompt_study_state{study="slow", state="interrupted"}', values: 1x70}
      - {series: 'fedprompt_study_state{study="first", state="running"}', values: 1x70}
      - {series: 'fedprompt_study_state{study="done", state="running"}', values: 0x70}
      - {series: 'fedprompt_last_progress_timestamp_seconds{study="quick"}', values: 0x20 1260+60x50}
      - {series: 'fedprompt_last_progress_timestamp_seconds{study="slow"}', values: 0x70}
      - {series: 'fedprompt_last_progress_timestamp_seconds{study="first"}', values: 0x40 2460+60x30}
      - {series: 'fedprompt_last_progress_timestamp_seconds{study="done"}', values: 0x70}
      - {series: 'fedprompt_round_duration_seconds{study="quick"}', values: 5x70}
      - {series: 'fedprompt_round_duration_seconds{study="slow"}', values: 1000x70}
      - {series: 'fedprompt_round_duration_seconds{study="done"}', values: 5x70}
      - {series: 'fedprompt_round_timeout_seconds{study="slow"}', values: 60x70}
      - {series: 'fedprompt_round_timeout_seconds{study="first"}', values: 1800x70}
    alert_rule_test:
      - {alertname: RoundStalled, eval_time: 9m}
      - alertname: RoundStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {study: quick, severity: critical}
            exp_annotations: {summary: quick has finished no round for 15m 0s.}
      - alertname: RoundStalled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {study: first, severity: critical}
            exp_annotations: {summary: first has finished no round for 35m 0s.}
      - alertname: RoundStalled
        eval_time: 55m
        exp_alerts:
          - exp_labels: {study: slow, severity: critical}
            exp_annotations: {summary: slow has finished no round for 55m 0s.}

  - name: trouble in a running study
    interval: 1m
    input_series:
      - {series: 'fedprompt_study_state{study="a", state="running"}', values: 1x60}
      - {series: 'fedprompt_study_state{study="done", state="running"}', values: 0x60}
      - {series: 'fedprompt_site_silent_rounds{study="a", site="north"}', values: 0 1 2 0x57}
      - {series: 'fedprompt_site_silent_rounds{study="done", site="north"}', values: 5x60}
      - {series: 'fedprompt_updates_refused_total{study="a", reason="not-finite"}', values: _x5 1x34 3x20}
      - {series: 'fedprompt_updates_refused_total{study="a", reason="no-reply"}', values: 0+1x60}
      - {series: 'fedprompt_updates_refused_total{study="done", reason="stale"}', values: 0+1x60}
      - series: fedprompt_best_validation_score_ratio{study="a", basis="site-mean", score="balanced_accuracy"}
        values: 0.8x60
      - series: fedprompt_validation_score_ratio{study="a", basis="site-mean", model="global", score="balanced_accuracy"}
        values: 0.75x9 0.6x50
      - series: fedprompt_validation_score_ratio{study="a", basis="pooled", model="global", score="balanced_accuracy"}
        values: 0.1x60
      - series: fedprompt_validation_score_ratio{study="a", basis="site-mean", model="personal", score="balanced_accuracy"}
        values: 0.1x60
      - {series: 'fedprompt_best_validation_score_ratio{study="done", score="balanced_accuracy"}', values: 0.8x60}
      - series: fedprompt_validation_score_ratio{study="done", model="global", score="balanced_accuracy"}
        values: 0.1x60
    alert_rule_test:
      - {alertname: SiteSilent, eval_time: 1m}
      - alertname: SiteSilent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {study: a, site: north, severity: warning}
            exp_annotations: {summary: north has been silent for 2 rounds of a.}
      - {alertname: SiteSilent, eval_time: 3m}
      - {alertname: UpdatesRefused, eval_time: 4m}
      - alertname: UpdatesRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {study: a, reason: not-finite, severity: warning}
            exp_annotations: {summary: a has lately refused 1 updates as not-finite.}
      - {alertname: UpdatesRefused, eval_time: 30m}
      - alertname: UpdatesRefused
        eval_time: 45m
        exp_alerts:
          - exp_labels: {study: a, reason: not-finite, severity: warning}
            exp_annotations: {summary: a has lately refused 2 updates as not-finite.}
      - {alertname: ScoreFalling, eval_time: 12m}
      - alertname: ScoreFalling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {study: a, basis: site-mean, score: balanced_accuracy, severity: warning}
            exp_annotations: {summary: The balanced accuracy of a is more than 10 points below its best.}

  - name: a study or the exporter fails
    interval: 1m
    input_series:
      - {series: 'fedprompt_study_state{study="a", state="failed"}', values: 0 1x9}
      - {series: 'up{job="fedprompt", instance="monitor:9192"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: StudyFailed, eval_time: 0m}
      - alertname: StudyFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {study: a, state: failed, severity: critical}
            exp_annotations: {summary: The state of a is failed.}
      - {alertname: MetricsDown, eval_time: 2m}
      - alertname: MetricsDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: fedprompt, instance: "monitor:9192", severity: critical}
            exp_annotations: {summary: "monitor:9192 serves no metrics, so no other alert can fire."}
