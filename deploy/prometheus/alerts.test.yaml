# promtool test rules alerts.test.yaml
# Each case has one series that must fire, and near misses, named for why they must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="device-agent",instance="bad"}
        values: 0x40
      - series: up{job="device-agent",instance="restarted"}
        values: 1x10 0x2 1x30
      - series: up{job="other",instance="other"}
        values: 0x40
    alert_rule_test:
      - alertname: DeviceAgentDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: device-agent}
            exp_annotations:
              summary: The agent on bad does not answer.
              runbook: docs/monitoring.md#deviceagentdown

  - interval: 1m
    input_series:
      - series: process_start_time_seconds{job="device-agent",instance="bad"}
        values: 0+60x40
      - series: process_start_time_seconds{job="device-agent",instance="upgraded"}
        values: 0x20 1200x20
    alert_rule_test:
      - alertname: DeviceAgentRestarting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, job: device-agent}
            exp_annotations:
              summary: The agent on bad keeps restarting.
              runbook: docs/monitoring.md#deviceagentrestarting

  - interval: 1m
    input_series:
      - series: device_agent_registered{instance="bad",resource="nvidia.com/gpu"}
        values: 0x40
      - series: device_agent_registered{instance="kubelet-restarted",resource="nvidia.com/gpu"}
        values: 1x28 0x3 1x9
    alert_rule_test:
      - alertname: DeviceAgentNotRegistered
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, resource: nvidia.com/gpu}
            exp_annotations:
              summary: Kubelet on bad does not have nvidia.com/gpu.
              runbook: docs/monitoring.md#deviceagentnotregistered

  - interval: 1m
    external_labels: {runbook_base: "https://example.com/agent/"}
    input_series:
      - series: device_agent_devices{instance="bad",resource="nvidia.com/gpu",health="healthy"}
        values: 8x25 0x15
      - series: device_agent_devices{instance="passing-xid",resource="nvidia.com/gpu",health="healthy"}
        values: 8x28 0x1 8x9
      - series: device_agent_devices{instance="well",resource="nvidia.com/gpu",health="unhealthy"}
        values: 0x40
    alert_rule_test:
      - alertname: DeviceAgentResourceEmpty
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, resource: nvidia.com/gpu, health: healthy}
            exp_annotations:
              summary: bad offers no nvidia.com/gpu.
              runbook: https://example.com/agent/docs/monitoring.md#deviceagentresourceempty

  - interval: 1m
    input_series:
      - series: device_agent_physical_device_state{instance="bad",device="GPU-a",state="unhealthy"}
        values: 1x40
      - series: device_agent_physical_device_state{instance="cordoned",device="GPU-a",state="draining"}
        values: 1x40
      - series: device_agent_physical_device_state{instance="passing-xid",device="GPU-a",state="unhealthy"}
        values: 0x28 1x2 0x9
    alert_rule_test:
      - alertname: DeviceAgentDeviceUnhealthy
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: GPU-a, state: unhealthy}
            exp_annotations:
              summary: GPU-a on bad is unhealthy.
              runbook: docs/monitoring.md#deviceagentdeviceunhealthy

  - interval: 1m
    input_series:
      - series: device_agent_physical_device_state{instance="bad",device="GPU-a",state="draining"}
        values: 1x1500
      - series: device_agent_physical_device_state{instance="maintenance",device="GPU-a",state="draining"}
        values: 0x1400 1x100
    alert_rule_test:
      - alertname: DeviceAgentDeviceDrainingForLong
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, device: GPU-a, state: draining}
            exp_annotations:
              summary: GPU-a on bad has taken no new pod for a day.
              runbook: docs/monitoring.md#deviceagentdevicedrainingforlong

  - interval: 1m
    input_series:
      - series: device_agent_gpu_info{instance="bad",gpu="GPU-a"}
        values: 1x60 stale
      - series: device_agent_build_info{instance="bad"}
        values: 1x100
      - series: device_agent_gpu_info{instance="whole",gpu="GPU-a"}
        values: 1x100
      - series: device_agent_gpu_info{instance="whole",gpu="MIG-of-an-old-layout"}
        values: 1x60 stale
      - series: device_agent_build_info{instance="whole"}
        values: 1x100
      - series: device_agent_gpu_info{instance="switched-off",gpu="GPU-a"}
        values: 1x60 stale
    alert_rule_test:
      - alertname: DeviceAgentGpuMissing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad shows fewer GPUs than an hour ago.
              runbook: docs/monitoring.md#deviceagentgpumissing

  - interval: 1m
    input_series:
      - series: device_agent_kubelet_call_errors_total{instance="bad",plugin="vgpu",method="Allocate"}
        values: _x25 1x15
      - series: device_agent_kubelet_call_errors_total{instance="long-ago",plugin="vgpu",method="Allocate"}
        values: 3x40
    alert_rule_test:
      - alertname: DeviceAgentCallsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, plugin: vgpu, method: Allocate}
            exp_annotations:
              summary: vgpu on bad has failed a call of Allocate.
              runbook: docs/monitoring.md#deviceagentcallsfailing

  - interval: 1m
    input_series:
      - series: device_agent_component_restarts_total{instance="bad",component="lvm"}
        values: 0+1x40
      - series: device_agent_component_restarts_total{instance="once",component="lvm"}
        values: 0x25 1x15
    alert_rule_test:
      - alertname: DeviceAgentComponentFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, component: lvm}
            exp_annotations:
              summary: lvm on bad keeps failing.
              runbook: docs/monitoring.md#deviceagentcomponentfailing

  - interval: 1m
    input_series:
      - series: device_agent_config_last_reload_successful{instance="bad"}
        values: 0x40
      - series: device_agent_config_last_reload_successful{instance="corrected"}
        values: 1x24 0x8 1x8
    alert_rule_test:
      - alertname: DeviceAgentConfigurationRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The agent on bad has refused its configuration file.
              runbook: docs/monitoring.md#deviceagentconfigurationrefused

  - interval: 1m
    input_series:
      - series: device_agent_checkpoint_errors_total{instance="bad"}
        values: 0x20 1x20
      - series: device_agent_checkpoint_errors_total{instance="long-ago"}
        values: 1x40
    alert_rule_test:
      - alertname: DeviceAgentCheckpointUnreadable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Kubelet's checkpoint on bad could not be read.
              runbook: docs/monitoring.md#deviceagentcheckpointunreadable

  - interval: 1m
    input_series:
      - series: device_agent_lvm_scan_failures_total{instance="bad"}
        values: 0+1x40
      - series: device_agent_lvm_scan_failures_total{instance="once"}
        values: 0x27 1x13
    alert_rule_test:
      - alertname: DeviceAgentLvmScansFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: lvm keeps failing on bad.
              runbook: docs/monitoring.md#deviceagentlvmscansfailing

  - interval: 1m
    input_series:
      - series: device_agent_lvm_free_bytes{instance="bad",volume_group="ssd"}
        values: 4x40
      - series: device_agent_lvm_size_bytes{instance="bad",volume_group="ssd"}
        values: 100x40
      - series: device_agent_lvm_free_bytes{instance="at-reserve",volume_group="ssd"}
        values: 10x40
      - series: device_agent_lvm_size_bytes{instance="at-reserve",volume_group="ssd"}
        values: 100x40
      - series: device_agent_lvm_free_bytes{instance="thin",volume_group="ssd"}
        values: 0x40
      - series: device_agent_lvm_size_bytes{instance="thin",volume_group="ssd"}
        values: 100x40
      - series: device_agent_lvm_thin_pool_used_ratio{instance="thin",volume_group="ssd",part="data"}
        values: 0.2x40
    alert_rule_test:
      - alertname: DeviceAgentVolumeGroupFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, volume_group: ssd}
            exp_annotations:
              summary: ssd on bad has less than 5% free.
              runbook: docs/monitoring.md#deviceagentvolumegroupfull

  - interval: 1m
    input_series:
      - series: device_agent_lvm_thin_pool_used_ratio{instance="bad",volume_group="ssd",part="data"}
        values: 0.9x40
      - series: device_agent_lvm_thin_pool_used_ratio{instance="bad",volume_group="ssd",part="metadata"}
        values: 0.89x40
    alert_rule_test:
      - alertname: DeviceAgentThinPoolNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, volume_group: ssd, part: data}
            exp_annotations:
              summary: The thin pool in ssd on bad is running out of data space.
              runbook: docs/monitoring.md#deviceagentthinpoolnearlyfull

  - interval: 1m
    input_series:
      - series: device_agent_volume_available_bytes{volume="ssd/a",namespace="shop",pod="db-0"}
        values: 4x40
      - series: device_agent_volume_used_bytes{volume="ssd/a",namespace="shop",pod="db-0"}
        values: 96x40
      - series: device_agent_volume_available_bytes{volume="ssd/b",namespace="shop",pod="db-1"}
        values: 6x40
      - series: device_agent_volume_used_bytes{volume="ssd/b",namespace="shop",pod="db-1"}
        values: 94x40
    alert_rule_test:
      - alertname: DeviceAgentVolumeNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, volume: ssd/a, namespace: shop, pod: db-0}
            exp_annotations:
              summary: ssd/a of shop/db-0 has less than 5% free.
              runbook: docs/monitoring.md#deviceagentvolumenearlyfull

  - interval: 1m
    input_series:
      - series: device_agent_csi_registered{instance="bad"}
        values: 0x40
      - series: device_agent_csi_registered{instance="booting"}
        values: 1x27 0x12
    alert_rule_test:
      - alertname: DeviceAgentVolumeDriverNotRegistered
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: Kubelet on bad does not have the volume driver.
              runbook: docs/monitoring.md#deviceagentvolumedrivernotregistered

  - interval: 1m
    input_series:
      - series: device_agent_csi_calls_total{instance="bad",method="NodePublishVolume",result="failed"}
        values: 0+1x40
      - series: device_agent_csi_calls_total{instance="once",method="NodePublishVolume",result="failed"}
        values: 0x20 1x19
      - series: device_agent_csi_calls_total{instance="busy",method="NodePublishVolume",result="succeeded"}
        values: 0+1x40
    alert_rule_test:
      - alertname: DeviceAgentVolumeCallsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, method: NodePublishVolume, result: failed}
            exp_annotations:
              summary: NodePublishVolume keeps failing on bad.
              runbook: docs/monitoring.md#deviceagentvolumecallsfailing

  - interval: 1m
    input_series:
      - series: device_agent_volume_removals_blocked{instance="bad"}
        values: 1x40
      - series: device_agent_volume_removals_blocked{instance="brief"}
        values: 0x25 1x14
    alert_rule_test:
      - alertname: DeviceAgentVolumeRemovalBlocked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A volume on bad cannot be wiped or removed.
              runbook: docs/monitoring.md#deviceagentvolumeremovalblocked

  - interval: 1m
    input_series:
      - series: device_agent_informer_staleness_seconds{instance="bad",resource="pods"}
        values: 0+60x40
      - series: device_agent_informer_staleness_seconds{instance="bad",resource="nodes"}
        values: 0+60x40
      - series: device_agent_informer_staleness_seconds{instance="quiet",resource="pods"}
        values: 70x40
    alert_rule_test:
      - alertname: DeviceAgentApiOutOfSync
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The agent on bad hears nothing from the API server.
              runbook: docs/monitoring.md#deviceagentapioutofsync

  - interval: 1m
    input_series:
      - series: device_agent_leader{instance="a",lease="orphan"}
        values: 0x40
      - series: device_agent_leader{instance="a",lease="led"}
        values: 0x40
      - series: device_agent_leader{instance="b",lease="led"}
        values: 1x40
    alert_rule_test:
      - alertname: DeviceAgentNoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, lease: orphan}
            exp_annotations:
              summary: No agent holds the Lease orphan.
              runbook: docs/monitoring.md#deviceagentnoleader

  - interval: 1m
    input_series:
      - series: device_agent_webhook_certificate_expiry_timestamp_seconds{instance="bad"}
        values: 864000x40
      - series: device_agent_webhook_certificate_expiry_timestamp_seconds{instance="renewed"}
        values: 8640000x40
      - series: device_agent_webhook_certificate_expiry_timestamp_seconds{instance="no-certificate"}
        values: 0x40
    alert_rule_test:
      - alertname: DeviceAgentCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The webhook certificate on bad expires within 14 days.
              runbook: docs/monitoring.md#deviceagentcertificateexpiring

  - interval: 1m
    input_series:
      - series: device_agent_operator_objects_with_warnings{instance="bad",kind="GpuDevicePlugin"}
        values: 1x40
      - series: device_agent_operator_objects_with_warnings{instance="bad",kind="QatDevicePlugin"}
        values: 0x40
    alert_rule_test:
      - alertname: DeviceAgentOperatorObjectBlocked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, kind: GpuDevicePlugin}
            exp_annotations:
              summary: A GpuDevicePlugin is invalid, blocked or overlaps another.
              runbook: docs/monitoring.md#deviceagentoperatorobjectblocked

  - interval: 1m
    input_series:
      - series: device_agent_node_resource_degraded_nodes{instance="bad"}
        values: 2x40
      - series: device_agent_node_resource_degraded_nodes{instance="just-started"}
        values: _x25 1x7 0x8
    alert_rule_test:
      - alertname: DeviceAgentNodeResourcesDegraded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The agent on bad has no fresh usage for some nodes.
              runbook: docs/monitoring.md#deviceagentnoderesourcesdegraded

  - interval: 1m
    input_series:
      - series: device_agent_node_resource_limited_pods{instance="bad",state="uncapped"}
        values: 1x40
      - series: device_agent_node_resource_limited_pods{instance="fine",state="capped"}
        values: 5x40
    alert_rule_test:
      - alertname: DeviceAgentPodsUncapped
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, state: uncapped}
            exp_annotations:
              summary: Batch or mid pods on bad are not held to their limits.
              runbook: docs/monitoring.md#deviceagentpodsuncapped

  - interval: 1m
    input_series:
      - series: device_agent_qos_eviction_blocked{instance="bad",reason="budget"}
        values: 1x40
      - series: device_agent_qos_eviction_blocked{instance="brief",reason="api_server"}
        values: 0x27 1x12
    alert_rule_test:
      - alertname: DeviceAgentEvictionBlocked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: budget}
            exp_annotations:
              summary: "Batch pods on bad cannot be evicted: budget."
              runbook: docs/monitoring.md#deviceagentevictionblocked

  - interval: 1m
    input_series:
      - series: device_agent_qos_batch_cpu_at_minimum{instance="bad"}
        values: 1x40
      - series: device_agent_qos_batch_cpu_at_minimum{instance="peak"}
        values: 0x15 1x24
    alert_rule_test:
      - alertname: DeviceAgentBatchAtMinimum
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Batch pods on bad get only their minimum of CPU.
              runbook: docs/monitoring.md#deviceagentbatchatminimum

  - interval: 1m
    input_series:
      - series: device_agent_node_resource_term{node="bad",resource="batch-cpu",term="floor"}
        values: 500x90
      - series: device_agent_node_resource_term{node="fine",resource="batch-cpu",term="capacity"}
        values: 500x90
    alert_rule_test:
      - alertname: DeviceAgentFloorHolds
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, node: bad, resource: batch-cpu, term: floor}
            exp_annotations:
              summary: Pods on bad request more batch-cpu than is idle.
              runbook: docs/monitoring.md#deviceagentfloorholds
