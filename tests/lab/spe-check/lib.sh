# Sourced in the guest.
cp /mnt/pmuscope /tmp/; cp /mnt/work /tmp/walker; cp /mnt/work /tmp/stirrer
mkdir -p /mnt/out; failed=0
workload() { # NAME FUNCTION CPUS [BUSY_US NAP_US]
  mkdir -p /sys/fs/cgroup/system.slice/$1.service
  sh -c "echo \$\$ >/sys/fs/cgroup/system.slice/$1.service/cgroup.procs; exec taskset -c $3 /tmp/$1 $2 $4 $5" &
  sleep 0.1
}
model() { rmmod spe_model && insmod /mod/spe-model.ko "$@"; }
scrape() { wget -qO /mnt/out/$name.metrics http://127.0.0.1:10164/metrics; }
start() { # NAME SETTINGS
  name=$1
  echo "{limits: {overhead: ${BUDGET:-100%}}, counters: [], symbols: ${SYMBOLS:-none}, sessions: [{kind: memory, $2}]}" >/tmp/config.yaml
  $PREFIX /tmp/pmuscope --config /tmp/config.yaml 2>/mnt/out/$name.log &
  agent=$!
}
finish() { # A pause ends the run, so that both sides stand still.
  kill -USR1 $agent
  for try in $(seq 30); do sleep 0.5; scrape; ! grep -q '^pmuscope_source_state.*"paused".* 1$' /mnt/out/$name.metrics || break; done
  cat /proc/spe-model >/mnt/out/$name.truth
  kill $agent; wait $agent
  if awk -v short=${SHORT:-0} -f /mnt/compare.awk /mnt/out/$name.truth /mnt/out/$name.metrics >/tmp/diff; then echo "ok $name"; else echo "FAIL $name"; failed=1; fi
  cat /tmp/diff; head -1 /mnt/out/$name.truth
  grep -E '^pmuscope_(dropped_total|source_state|sessions_total|session_period|session_active|session_named)' /mnt/out/$name.metrics |
    grep -v ' 0$' | grep -v '"degraded"' | sed 's/^pmuscope_/  /; s/node="[^"]*",*//; s/,*s[a-z]*="memory",*//'
  grep -iE 'warn|error|panic' /mnt/out/$name.log | grep -v paused | cut -c29-300
}
hot() { grep '^pmuscope_hot_function_share_ratio' /mnt/out/$name.metrics | awk '$NF > 0.04' | sed 's/^[a-z_]*/  /; s/node="[^"]*",*//; s/cgroup_kind="[^"]*",*//; s/session="[^"]*",*//; s/unit="[^"]*",*//'; }
try() { start "$1" "$2"; sleep ${3:-2}; finish; }
