# Alert rules for a server with --watch and --status. docs/service.md says how to install them.
groups:
  - name: drod
    rules:
      - alert: DrodServerDown
        expr: up{job="drod"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The fleet's server does not answer.

      - alert: DrodForgottenPhotosInService
        expr: drod_sites_owed_erasure > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: After a restore, the version in service may hold photos that were forgotten.

      - alert: DrodDeviceHoldsWithdrawnVersion
        expr: drod_device_holds_withdrawn_version == 1
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.device }} holds a version that was rolled back, or that has erased photos."

      - alert: DrodDeviceAway
        expr: time() - drod_device_last_contact_timestamp_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} has been away for over an hour."

      - alert: DrodBatchNeedsPerson
        expr: drod_batches{state=~"held|set aside"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} batches are {{ $labels.state }}. drod fleet status has the commands."

      - alert: DrodRetryStuck
        expr: drod_batches{state=~"to retry|to remove"} > 0
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "Batches have been {{ $labels.state }} for six hours. drod fleet status says what they wait for."

      - alert: DrodErasureWaits
        expr: drod_device_erasure_waits == 1
        for: 3d
        labels: { severity: warning }
        annotations:
          summary: "Photos that were forgotten at {{ $labels.device }} have been in the model for three days."

      - alert: DrodNoNewVersion
        expr: >-
          time() - drod_version_timestamp_seconds > 7 * 86400
          and on (instance) sum by (instance) (drod_device_has_photos) > 0
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: Photos wait, and the version in service is over a week old.

      - alert: DrodWarnings
        expr: drod_warnings > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "drod fleet status has {{ $value }} warnings."
