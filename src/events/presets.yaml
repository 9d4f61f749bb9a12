# For each preset, the first row that fits the chip is used. Formulas give fractions, not percentages.
# The codes and formulas are the vendors': Arm's telemetry solution, Intel's perfmon, Linux's pmu-events, libkperf.
chips:
  n1: {arm: [{implementer: 0x41, part: 0xd0c}]}
  n2-before-r0p3: {arm: [{implementer: 0x41, part: 0xd49}, {implementer: 0x6d, part: 0xd49}], max_revision: 2}
  n2: {arm: [{implementer: 0x41, part: 0xd49}, {implementer: 0x6d, part: 0xd49}]}
  n3: {arm: [{implementer: 0x41, part: 0xd8e}]}
  v1: {arm: [{implementer: 0x41, part: 0xd40}]}
  v2: {arm: [{implementer: 0x41, part: 0xd4f}]}
  v3: {arm: [{implementer: 0x41, part: 0xd84}]}
  kunpeng-920: {arm: [{implementer: 0x48, part: 0xd01}]}
  kunpeng-d02: {arm: [{implementer: 0x48, part: 0xd02}]}
  kunpeng-d06: {arm: [{implementer: 0x48, part: 0xd06}]}
  zen4: {amd: [{family: 25, first: 0x10, last: 0x1f}, {family: 25, first: 0x60, last: 0xff}]}
  zen5: {amd: [{family: 26, first: 0x00, last: 0x4f}, {family: 26, first: 0x60, last: 0x7f}]}
  ice-lake: {intel: [0x6a, 0x6c, 0x7d, 0x7e, 0x8c, 0x8d, 0xa7]}
  sapphire-rapids: {intel: [0x8f, 0xcf]}
  granite-rapids: {intel: [0xad, 0xae]}
  intel-hybrid: {intel: [0x97, 0x9a, 0xb7, 0xba, 0xbf, 0xaa, 0xac], pmu: cpu_core}

presets:
  - preset: ipc
    events: [cycles, instructions]
    derived: {ipc: instructions / cycles}

  - preset: cache
    chips: &neoverse [n1, n2, n3, v1, v2, v3]
    events:
      - instructions
      - cpu/event=0x03,name=l1d_misses/
      - cpu/event=0x17,name=l2_misses/
      - cpu/event=0x36,name=llc_accesses/
      - cpu/event=0x37,name=llc_misses/
    derived: &cache
      l1d_mpki: l1d_misses / instructions * 1000
      l2_mpki: l2_misses / instructions * 1000
      llc_mpki: llc_misses / instructions * 1000
      llc_miss_ratio: llc_misses / llc_accesses
  - preset: cache
    chips: &kunpeng [kunpeng-920, kunpeng-d02, kunpeng-d06]
    events:
      - instructions
      - cpu/event=0x03,name=l1d_misses/
      - cpu/event=0x17,name=l2_misses/
      - cpu/event=0x32,name=llc_accesses/
      - cpu/event=0x33,name=llc_misses/
    derived: *cache
  # A Zen core cannot count its L3.
  - preset: cache
    chips: &zen [zen4, zen5]
    events:
      - instructions
      - cpu/event=0x44,umask=0xff,name=l1d_misses/
      - cpu/event=0x64,umask=0x09,name=l2_misses/
    derived:
      l1d_mpki: l1d_misses / instructions * 1000
      l2_mpki: l2_misses / instructions * 1000
  - preset: cache
    chips: [ice-lake]
    events:
      - instructions
      - cpu/event=0x51,umask=0x01,name=l1d_misses/
      - cpu/event=0xf1,umask=0x1f,name=l2_misses/
      - cpu/event=0x2e,umask=0x4f,name=llc_accesses/
      - cpu/event=0x2e,umask=0x41,name=llc_misses/
    derived: *cache
  - preset: cache
    chips: &golden-cove [sapphire-rapids, granite-rapids, intel-hybrid]
    events:
      - instructions
      - cpu/event=0x51,umask=0x01,name=l1d_misses/
      - cpu/event=0x25,umask=0x1f,name=l2_misses/
      - cpu/event=0x2e,umask=0x4f,name=llc_accesses/
      - cpu/event=0x2e,umask=0x41,name=llc_misses/
    derived: *cache
  - preset: cache
    events: [instructions, l1-dcache-load-misses, llc-loads, llc-load-misses]
    derived:
      l1d_mpki: l1-dcache-load-misses / instructions * 1000
      llc_mpki: llc-load-misses / instructions * 1000
      llc_miss_ratio: llc-load-misses / llc-loads

  - preset: branch
    chips: *neoverse
    events: [instructions, "cpu/event=0x21,name=branches/", "cpu/event=0x22,name=branch-misses/"]
    derived: &branch
      branch_mpki: branch-misses / instructions * 1000
      branch_miss_ratio: branch-misses / branches
  - preset: branch
    events: [instructions, branches, branch-misses]
    derived: *branch

  - preset: tlb
    chips: [n1, n2, n3, v1, v2, v3, kunpeng-920]
    events: [instructions, "cpu/event=0x34,name=dtlb_walks/", "cpu/event=0x35,name=itlb_walks/"]
    derived: &tlb
      dtlb_mpki: dtlb_walks / instructions * 1000
      itlb_mpki: itlb_walks / instructions * 1000
  - preset: tlb
    chips: *zen
    events: [instructions, "cpu/event=0x45,umask=0xf0,name=dtlb_walks/", "cpu/event=0x85,umask=0x0f,name=itlb_walks/"]
    derived: *tlb
  - preset: tlb
    chips: [ice-lake]
    events:
      - instructions
      - cpu/event=0x08,umask=0x0e,name=dtlb_load_walks/
      - cpu/event=0x49,umask=0x0e,name=dtlb_store_walks/
      - cpu/event=0x85,umask=0x0e,name=itlb_walks/
    derived: &intel-tlb
      dtlb_mpki: (dtlb_load_walks + dtlb_store_walks) / instructions * 1000
      itlb_mpki: itlb_walks / instructions * 1000
  - preset: tlb
    chips: *golden-cove
    events:
      - instructions
      - cpu/event=0x12,umask=0x0e,name=dtlb_load_walks/
      - cpu/event=0x13,umask=0x0e,name=dtlb_store_walks/
      - cpu/event=0x11,umask=0x0e,name=itlb_walks/
    derived: *intel-tlb

  # The N1 counts stalled cycles, not slots, so it has no four-way split.
  - preset: topdown
    chips: [n1]
    events: [cycles, "cpu/event=0x23,name=stall_frontend/", "cpu/event=0x24,name=stall_backend/"]
    derived:
      frontend_stalled_cycles: stall_frontend / cycles
      backend_stalled_cycles: stall_backend / cycles
  - preset: topdown
    chips: [v1]
    events: &slots-and-mispredictions
      - cycles
      - cpu/event=0x3a,name=op_retired/
      - cpu/event=0x3b,name=op_spec/
      - cpu/event=0x3d,name=stall_slot_backend/
      - cpu/event=0x3e,name=stall_slot_frontend/
      - cpu/event=0x3f,name=stall_slot/
      - cpu/event=0x10,name=br_mis_pred/
    derived:
      frontend_bound: (stall_slot_frontend / 8 - 4 * br_mis_pred) / cycles
      backend_bound: stall_slot_backend / 8 / cycles
      retiring: &retiring-8 op_retired / op_spec * (1 - stall_slot / 8 / cycles)
      bad_speculation: &bad-8 (1 - op_retired / op_spec) * (1 - stall_slot / 8 / cycles) + 4 * br_mis_pred / cycles
  - preset: topdown
    chips: [v2]
    events: *slots-and-mispredictions
    derived:
      frontend_bound: (stall_slot_frontend / 8 - br_mis_pred) / cycles
      backend_bound: (stall_slot_backend / 8 - 3 * br_mis_pred) / cycles
      retiring: *retiring-8
      bad_speculation: *bad-8
  # These revisions count one stalled slot too many in every cycle.
  - preset: topdown
    chips: [n2-before-r0p3]
    events: *slots-and-mispredictions
    derived:
      frontend_bound: ((stall_slot_frontend - cycles) / 5 - br_mis_pred) / cycles
      backend_bound: &backend-5 (stall_slot_backend / 5 - 3 * br_mis_pred) / cycles
      retiring: op_retired / op_spec * (1 - (stall_slot - cycles) / 5 / cycles)
      bad_speculation: (1 - op_retired / op_spec) * (1 - (stall_slot - cycles) / 5 / cycles) + 4 * br_mis_pred / cycles
  - preset: topdown
    chips: [n2]
    events: *slots-and-mispredictions
    derived:
      frontend_bound: (stall_slot_frontend / 5 - br_mis_pred) / cycles
      backend_bound: *backend-5
      retiring: &retiring-5 op_retired / op_spec * (1 - stall_slot / 5 / cycles)
      bad_speculation: (1 - op_retired / op_spec) * (1 - stall_slot / 5 / cycles) + 4 * br_mis_pred / cycles
  - preset: topdown
    chips: [n3]
    events: &slots-and-flushes
      - cycles
      - cpu/event=0x3a,name=op_retired/
      - cpu/event=0x3b,name=op_spec/
      - cpu/event=0x3d,name=stall_slot_backend/
      - cpu/event=0x3e,name=stall_slot_frontend/
      - cpu/event=0x3f,name=stall_slot/
      - cpu/event=0x8162,name=stall_frontend_flush/
    derived:
      frontend_bound: (stall_slot_frontend / 5 - stall_frontend_flush) / cycles
      backend_bound: stall_slot_backend / 5 / cycles
      retiring: *retiring-5
      bad_speculation: (1 - op_retired / op_spec) * (1 - stall_slot / 5 / cycles) + stall_frontend_flush / cycles
  - preset: topdown
    chips: [v3]
    events: *slots-and-flushes
    derived:
      frontend_bound: (stall_slot_frontend / 10 - stall_frontend_flush) / cycles
      backend_bound: stall_slot_backend / 10 / cycles
      retiring: op_retired / op_spec * (1 - stall_slot / 10 / cycles)
      bad_speculation: (1 - op_retired / op_spec) * (1 - stall_slot / 10 / cycles) + stall_frontend_flush / cycles
  - preset: topdown
    chips: [kunpeng-920]
    events: [cycles, instructions, "cpu/event=0x1b,name=inst_spec/", "cpu/event=0x2014,name=fetch_bubble/"]
    derived:
      frontend_bound: fetch_bubble / 4 / cycles
      backend_bound: 1 - (fetch_bubble + inst_spec) / 4 / cycles
      retiring: instructions / 4 / cycles
      bad_speculation: (inst_spec - instructions) / 4 / cycles
  - preset: topdown
    chips: [zen4]
    events: &zen-slots
      - cycles
      - cpu/event=0xc1,name=ops_retired/
      - cpu/event=0xaa,umask=0x07,name=ops_dispatched/
      - cpu/event=0x1a0,umask=0x01,name=frontend_slots/
      - cpu/event=0x1a0,umask=0x1e,name=backend_slots/
      - cpu/event=0x1a0,umask=0x60,name=smt_slots/
    derived:
      frontend_bound: frontend_slots / 6 / cycles
      backend_bound: backend_slots / 6 / cycles
      smt_contention: smt_slots / 6 / cycles
      retiring: ops_retired / 6 / cycles
      bad_speculation: (ops_dispatched - ops_retired) / 6 / cycles
  - preset: topdown
    chips: [zen5]
    events: *zen-slots
    derived:
      frontend_bound: frontend_slots / 8 / cycles
      backend_bound: backend_slots / 8 / cycles
      smt_contention: smt_slots / 8 / cycles
      retiring: ops_retired / 8 / cycles
      bad_speculation: (ops_dispatched - ops_retired) / 8 / cycles
  - preset: topdown
    chips: [ice-lake]
    events:
      - slots
      - topdown-retiring
      - topdown-bad-spec
      - topdown-fe-bound
      - topdown-be-bound
      - cpu/event=0x0d,umask=0x10,name=uop_dropping/
      - cpu/event=0x0d,umask=0x01,cmask=1,edge,name=clears/
    derived:
      frontend_bound: &intel-frontend
        topdown-fe-bound / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound) - uop_dropping / slots
      backend_bound:
        topdown-be-bound / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound) + 5 * clears / slots
      retiring: &intel-retiring
        topdown-retiring / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound)
      bad_speculation:
        max(0, topdown-bad-spec / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound)
        + (uop_dropping - 5 * clears) / slots)
  - preset: topdown
    chips: *golden-cove
    events:
      - slots
      - topdown-retiring
      - topdown-bad-spec
      - topdown-fe-bound
      - topdown-be-bound
      - cpu/event=0xad,umask=0x10,name=uop_dropping/
    derived:
      frontend_bound: *intel-frontend
      backend_bound: topdown-be-bound / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound)
      retiring: *intel-retiring
      bad_speculation:
        topdown-bad-spec / (topdown-retiring + topdown-bad-spec + topdown-fe-bound + topdown-be-bound) + uop_dropping / slots

  - preset: memory-bandwidth
    chips: *kunpeng
    events: ["hisi_sccl*_ddrc*/flux_rd,name=reads/", "hisi_sccl*_ddrc*/flux_wr,name=writes/"]
    derived:
      read_bytes_per_second: reads * 32 / duration_time
      write_bytes_per_second: writes * 32 / duration_time
  - preset: memory-bandwidth
    chips: *zen
    events: ["amd_umc/event=0x0a,rdwrmask=1,name=reads/", "amd_umc/event=0x0a,rdwrmask=2,name=writes/"]
    derived: &lines-of-64
      read_bytes_per_second: reads * 64 / duration_time
      write_bytes_per_second: writes * 64 / duration_time
  - preset: memory-bandwidth
    chips: [ice-lake]
    events: ["uncore_imc/event=0x04,umask=0x0f,name=reads/", "uncore_imc/event=0x04,umask=0x30,name=writes/"]
    derived: *lines-of-64
  - preset: memory-bandwidth
    chips: [sapphire-rapids]
    events: ["uncore_imc/event=0x05,umask=0xcf,name=reads/", "uncore_imc/event=0x05,umask=0xf0,name=writes/"]
    derived: *lines-of-64
  - preset: memory-bandwidth
    chips: [granite-rapids]
    events:
      - uncore_imc/event=0x05,umask=0xcf,name=reads_0/
      - uncore_imc/event=0x05,umask=0xf0,name=writes_0/
      - uncore_imc/event=0x06,umask=0xcf,name=reads_1/
      - uncore_imc/event=0x06,umask=0xf0,name=writes_1/
    derived:
      read_bytes_per_second: (reads_0 + reads_1) * 64 / duration_time
      write_bytes_per_second: (writes_0 + writes_1) * 64 / duration_time

  - preset: l3
    chips: [kunpeng-d02]
    events:
      - cpu/event=0x32,name=l3_accesses/
      - cpu/event=0x33,name=l3_misses/
      - hisi_sccl*_l3c*/event=0x80,tt_core=0xff,name=l3c_latency/
      - hisi_sccl*_l3c*/event=0xb8,tt_core=0xff,name=l3c_references/
      - hisi_sccl*_l3c*/event=0xce,tt_core=0xff,name=l3c_retries/
    derived:
      l3_latency_ns: l3c_latency / (l3c_references - l3c_retries) * 0.3448
      <<: &l3
        l3_bytes_per_second: l3_accesses * 64 / duration_time
        l3_miss_ratio: l3_misses / l3_accesses
  - preset: l3
    chips: *kunpeng
    events: ["cpu/event=0x32,name=l3_accesses/", "cpu/event=0x33,name=l3_misses/"]
    derived: *l3

  - preset: cross-socket
    chips: *kunpeng
    events:
      - hisi_sccl*_hha*/event=0x00,name=operations/
      - hisi_sccl*_hha*/event=0x01,name=from_other_socket/
      - hisi_sccl*_hha*/event=0x02,name=from_other_die/
    derived:
      cross_socket_ratio: from_other_socket / operations
      cross_numa_ratio: from_other_die / operations

  # Traffic is counted in units of 4 bytes, over all root ports.
  - preset: pcie
    chips: [kunpeng-d02, kunpeng-d06]
    events:
      - hisi_pcie*_core*/event=0x0804,port=0xffff,name=rx_read_flux/
      - hisi_pcie*_core*/event=0x0104,port=0xffff,name=rx_write_flux/
      - hisi_pcie*_core*/event=0x0405,port=0xffff,name=tx_read_flux/
      - hisi_pcie*_core*/event=0x0105,port=0xffff,name=tx_write_flux/
      - hisi_pcie*_core*/event=0x00210,port=0xffff,name=rx_read_latency/
      - hisi_pcie*_core*/event=0x10210,port=0xffff,name=rx_reads/
      - hisi_pcie*_core*/event=0x00010,port=0xffff,name=rx_write_latency/
      - hisi_pcie*_core*/event=0x10010,port=0xffff,name=rx_writes/
      - hisi_pcie*_core*/event=0x00011,port=0xffff,name=tx_read_latency/
      - hisi_pcie*_core*/event=0x10011,port=0xffff,name=tx_reads/
    derived:
      rx_read_bytes_per_second: rx_read_flux * 4 / duration_time
      rx_write_bytes_per_second: rx_write_flux * 4 / duration_time
      tx_read_bytes_per_second: tx_read_flux * 4 / duration_time
      tx_write_bytes_per_second: tx_write_flux * 4 / duration_time
      rx_read_latency_ns: rx_read_latency / rx_reads
      rx_write_latency_ns: rx_write_latency / rx_writes
      tx_read_latency_ns: tx_read_latency / tx_reads
