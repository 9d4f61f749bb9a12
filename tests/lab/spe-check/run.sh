# Runs in the guest. Each case compares /metrics with /proc/spe-model, figure for figure.
. /mnt/lib.sh
expect() { grep -qE "$1" /mnt/out/$name.metrics || { echo "FAIL $name: no line like $1"; failed=1; }; }
cpu1() { echo $1 >/sys/devices/system/cpu/cpu1/online; }
fast='period: 65536' slice=/sys/fs/cgroup/system.slice
workload walker walk 0 1000 9000; walker=$!
workload stirrer stir 1 1000 9000; stirrer=$!

case_names() {
  model; SYMBOLS=elf try names "mode: user, $fast" 1
  expect 'function_share_ratio.*"walk".*walker.service.* (1|0\.9[0-9]*)$'
  expect 'function_share_ratio.*"stir".*stirrer.service.* (1|0\.9[0-9]*)$'
}
case_default() { model; try default "name: memory" 2; }
case_continuous() { model; try continuous "duration: 300ms, every: 300ms, $fast" 1.2; }
case_switches() { model context=0; try switches "duration: 300ms, every: 300ms, $fast" 1.2; }
# The model counts only what it samples, so the estimate is compared with a run that does not rest.
case_resting() {
  rate() { awk '/^pmuscope_memory_operations_total.*walker/ {all += $NF} /^pmuscope_session_active/ {time = $NF} END {print all / time}' /mnt/out/$name.metrics; }
  watch() { model context=0; start $1 "duration: 2s, every: 2s, mode: user, $fast"; sleep $2; scrape; kill $agent; wait $agent; }
  watch awake 3; exact=$(rate)
  BUDGET=$(awk '/^pmuscope_overhead_ratio/ {printf "%.8f", $NF / 2}' /mnt/out/$name.metrics) watch resting 9
  expect '^pmuscope_resting_cpus.* 2$'
  grep '^pmuscope_session_coverage' /mnt/out/$name.metrics
  awk -v exact=$exact -v estimate=$(rate) 'BEGIN {r = estimate / exact; near = r > 0.85 && r < 1.15; print (near ? "ok" : "FAIL"), "resting", r; exit !near}'
}
case_truncated() { model burst=3000; try truncated "cpu_budget: 100%" 0.6; expect 'aux_truncated.* [1-9]'; }
case_filters() {
  model; try filters "operations: [load, branch], event_filter: retired, min_latency: 10, $fast" 0.5
  ! grep -qE '^[a-z]+ (store|other|[a-z]+ [^ ]+ 0x(14|16|2)) ' /mnt/out/filters.truth || { echo "FAIL filters: not all applied"; failed=1; }
}
case_pause() { model; start pause "$fast"; sleep 0.5; kill -USR1 $agent; sleep 0.1; kill -USR2 $agent; sleep 0.5; finish; expect 'result="ok".* 2$'; }
# After a data loss the kernel may leave the unit running with no buffer, so a few whole records never arrive.
case_loss() { model loss=97; SHORT=0.1 try loss "$fast" 1; expect "damaged_records.* $(awk '{print $5; exit}' /mnt/out/loss.truth)\$"; }
# The driver loses what the CPU wrote since the last drain, and moves aux_head by terabytes.
case_hotplug() {
  model burst=16; start hotplug "name: memory"; sleep 2; cpu1 0; sleep 0.3; SHORT=0.1 finish
  cpu1 1; taskset -p 2 $stirrer >/dev/null
}
# A process that changes its cgroup in mid-run.
case_moved() {
  mkdir -p $slice/launcher.service; echo $walker >$slice/launcher.service/cgroup.procs
  model; start moved "mode: user, $fast"; sleep 0.3; echo $walker >$slice/walker.service/cgroup.procs; sleep 1.5; SHORT=0.3 finish
}
# The model serves some loads of the stack from a peer's cache.
case_profile() {
  /tmp/pmuscope profile --kind memory --pid $walker --duration 2s >/mnt/out/profile
  cat /mnt/out/profile
  grep -A2 "^cache line 1 (pid $walker)" /mnt/out/profile | grep -q ' walk+0x' && echo "ok profile"
}
# The model reports one mix of levels whatever runs, so the chase within L1 must fail. Instructions are exact here.
case_verify() {
  kill $walker $stirrer # QEMU counts the instructions of both CPUs as one's
  model; ! /tmp/pmuscope doctor --verify >/mnt/out/verify || return 1
  cat /mnt/out/verify
  [ "$(grep -oE '^(passed|failed|skipped) ' /mnt/out/verify | xargs)" = 'passed passed passed passed failed' ] && echo "ok verify"
}

for each in $(cat /mnt/cases); do case_$each || failed=1; done
! dmesg | grep -E 'WARNING|BUG|Oops' || failed=1
[ $failed = 0 ] && echo PASS || echo FAILED
exit $failed
