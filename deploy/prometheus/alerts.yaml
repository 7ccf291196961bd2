# Each alert has an entry of its name in docs/monitoring.md. The rules expect the job `device-agent`.
groups:
  - name: device-agent
    rules:
      - alert: DeviceAgentDown
        expr: up{job="device-agent"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentdown"

      - alert: DeviceAgentRestarting
        expr: changes(process_start_time_seconds{job="device-agent"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps restarting."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentrestarting"

      - alert: DeviceAgentNotRegistered
        expr: device_agent_registered == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kubelet on {{ $labels.instance }} does not have {{ $labels.resource }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentnotregistered"

      - alert: DeviceAgentResourceEmpty
        expr: device_agent_devices{health="healthy"} == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} offers no {{ $labels.resource }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentresourceempty"

      - alert: DeviceAgentDeviceUnhealthy
        expr: device_agent_physical_device_state{state="unhealthy"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is unhealthy."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentdeviceunhealthy"

      - alert: DeviceAgentDeviceDrainingForLong
        expr: device_agent_physical_device_state{state="draining"} == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has taken no new pod for a day."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentdevicedrainingforlong"

      - alert: DeviceAgentGpuMissing
        expr: |
          count by (instance) (device_agent_gpu_info{gpu!~"MIG-.*"} offset 1h)
            > (count by (instance) (device_agent_gpu_info{gpu!~"MIG-.*"})
              or 0 * count by (instance) (device_agent_build_info))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} shows fewer GPUs than an hour ago."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentgpumissing"

      - alert: DeviceAgentCallsFailing
        expr: |
          increase(device_agent_kubelet_call_errors_total[15m]) > 0
            or (device_agent_kubelet_call_errors_total > 0 unless device_agent_kubelet_call_errors_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.plugin }} on {{ $labels.instance }} has failed a call of {{ $labels.method }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentcallsfailing"

      - alert: DeviceAgentComponentFailing
        expr: increase(device_agent_component_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} keeps failing."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentcomponentfailing"

      - alert: DeviceAgentConfigurationRefused
        expr: device_agent_config_last_reload_successful == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has refused its configuration file."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentconfigurationrefused"

      - alert: DeviceAgentCheckpointUnreadable
        expr: increase(device_agent_checkpoint_errors_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Kubelet's checkpoint on {{ $labels.instance }} could not be read."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentcheckpointunreadable"

      - alert: DeviceAgentLvmScansFailing
        expr: increase(device_agent_lvm_scan_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "lvm keeps failing on {{ $labels.instance }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentlvmscansfailing"

      - alert: DeviceAgentVolumeGroupFull
        expr: |
          device_agent_lvm_free_bytes / device_agent_lvm_size_bytes < 0.05
            unless on (instance, volume_group) device_agent_lvm_thin_pool_used_ratio
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.volume_group }} on {{ $labels.instance }} has less than 5% free."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentvolumegroupfull"

      - alert: DeviceAgentThinPoolNearlyFull
        expr: device_agent_lvm_thin_pool_used_ratio >= 0.9
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The thin pool in {{ $labels.volume_group }} on {{ $labels.instance }} is running out of {{ $labels.part }} space."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentthinpoolnearlyfull"

      - alert: DeviceAgentVolumeNearlyFull
        expr: |
          device_agent_volume_available_bytes
            / (device_agent_volume_available_bytes + device_agent_volume_used_bytes) < 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.volume }} of {{ $labels.namespace }}/{{ $labels.pod }} has less than 5% free."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentvolumenearlyfull"

      - alert: DeviceAgentVolumeDriverNotRegistered
        expr: device_agent_csi_registered == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kubelet on {{ $labels.instance }} does not have the volume driver."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentvolumedrivernotregistered"

      - alert: DeviceAgentVolumeCallsFailing
        expr: increase(device_agent_csi_calls_total{result="failed"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing on {{ $labels.instance }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentvolumecallsfailing"

      - alert: DeviceAgentVolumeRemovalBlocked
        expr: device_agent_volume_removals_blocked > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A volume on {{ $labels.instance }} cannot be wiped or removed."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentvolumeremovalblocked"

      - alert: DeviceAgentApiOutOfSync
        expr: count by (instance) (device_agent_informer_staleness_seconds > 300)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} hears nothing from the API server."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentapioutofsync"

      - alert: DeviceAgentNoLeader
        expr: max by (lease) (device_agent_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No agent holds the Lease {{ $labels.lease }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentnoleader"

      - alert: DeviceAgentCertificateExpiring
        expr: |
          (device_agent_webhook_certificate_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The webhook certificate on {{ $labels.instance }} expires within 14 days."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentcertificateexpiring"

      - alert: DeviceAgentOperatorObjectBlocked
        expr: device_agent_operator_objects_with_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} is invalid, blocked or overlaps another."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentoperatorobjectblocked"

      - alert: DeviceAgentNodeResourcesDegraded
        expr: device_agent_node_resource_degraded_nodes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has no fresh usage for some nodes."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentnoderesourcesdegraded"

      - alert: DeviceAgentPodsUncapped
        expr: device_agent_node_resource_limited_pods{state="uncapped"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Batch or mid pods on {{ $labels.instance }} are not held to their limits."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentpodsuncapped"

      - alert: DeviceAgentEvictionBlocked
        expr: device_agent_qos_eviction_blocked > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Batch pods on {{ $labels.instance }} cannot be evicted: {{ $labels.reason }}."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentevictionblocked"

      - alert: DeviceAgentBatchAtMinimum
        expr: avg_over_time(device_agent_qos_batch_cpu_at_minimum[10m]) > 0.9
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Batch pods on {{ $labels.instance }} get only their minimum of CPU."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentbatchatminimum"

      - alert: DeviceAgentFloorHolds
        expr: device_agent_node_resource_term{term="floor"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} request more {{ $labels.resource }} than is idle."
          runbook: "{{ $externalLabels.runbook_base }}docs/monitoring.md#deviceagentfloorholds"
