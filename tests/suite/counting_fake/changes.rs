//! Groups through reloads, pauses and changes of the host. The tests take the place of the counting thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use perf_event_open_sys::bindings::PERF_SAMPLE_CGROUP;
use pmuscope::config::Config;
use pmuscope::count::Counting;
use pmuscope::host::Watch;
use pmuscope::kernel::Node;
use pmuscope::model::{Family, Report, Series, State};

use super::healthy;
use crate::support::fake::{FakeEvent, FakeKernel, INTEL_CORE, Machine, Tree};
use crate::support::*;

/// Every event of a fake CPU counts all the time, so `cpus` is 2 on two CPUs, for the node and for any cgroup.
const CLOCK: &str = "name: clock, engine: kernel, events: [cpu-clock], derived: {cpus: cpu-clock / 1e9 / duration_time}";

struct Rig {
    tree: Tree,
    machine: Arc<Machine>,
    watch: Watch,
    counting: Counting,
}

struct Reading(Vec<Report>);

fn config(groups: &str, rest: &str) -> Config {
    Config::parse(&format!("counters: [{groups}]\nsessions: []\n{rest}")).unwrap()
}

impl Rig {
    fn new(tree: Tree, machine: Arc<Machine>, config: &Config) -> Self {
        let (node, watch) = Node::new(tree.host(), Arc::new(FakeKernel(machine.clone())));
        Self {
            counting: Counting::new(node, config),
            tree,
            machine,
            watch,
        }
    }

    /// Two CPUs, and the cgroup `/system.slice/a.service`.
    fn with_clock(rest: &str) -> Self {
        let tree = Tree::arm(2, capture::MIDR);
        tree.cgroup("/system.slice/a.service");
        let config = config(&format!("{{{CLOCK}}}"), rest);
        Self::new(tree, Machine::new(6, |_| 1.0), &config)
    }

    fn reconcile(&mut self) {
        self.watch.update();
        self.counting.reconcile();
    }

    fn read(&mut self) -> Reading {
        self.reconcile();
        Reading(self.counting.read())
    }

    #[track_caller]
    fn read_until(&mut self, what: &str, holds: impl Fn(&Reading) -> bool) -> Reading {
        eventually(what, || {
            let reading = self.read();
            if holds(&reading) {
                Ok(reading)
            } else {
                Err(format!("{:?}", reading.0))
            }
        })
    }

    fn openings(&self) -> usize {
        self.machine.opened.lock().len()
    }
}

impl Reading {
    /// The series of a family that has this label, of its own or of its cgroup.
    fn find(&self, family: Family, key: &str, value: &str) -> Option<&Series> {
        for block in self.0.iter().flat_map(|report| &report.blocks) {
            let of_owner = block.owner.as_ref().and_then(|owner| owner.labels.get(key));
            for series in block.series.iter() {
                if series.family == family && series.labels.get(key).or(of_owner) == Some(value) {
                    return Some(series);
                }
            }
        }
        None
    }

    fn number(&self, family: Family, key: &str, value: &str) -> Option<f64> {
        self.find(family, key, value)?.number()
    }

    fn state(&self) -> State {
        self.0[0].source.state
    }
}

#[test]
fn a_reload_that_leaves_the_events_as_they_are_opens_none_and_restarts_no_counter() {
    let mut rig = Rig::with_clock("");
    let before = rig.read();
    let openings = rig.openings();
    let group = format!("{{{CLOCK}}}");
    for config in [
        config(&group, "limits: {cgroups: 7}"),
        config(&group, "cgroups: {exclude: /nothing, linger: 1s}"),
        config(&group, "cgroups: {include: '/system.slice/*'}"),
        config(&group, "cgroups: {engine: shared, max_switch_rate: 9}"),
        config(&group.replace("1e9", "1e6"), ""),
    ] {
        rig.counting.apply(&config);
        let after = rig.read();
        for family in [Family::CpuEvents, Family::CgroupEvents] {
            let old = before.find(family, "event", "cpu-clock").unwrap();
            let new = after.find(family, "event", "cpu-clock").unwrap();
            assert!(new.start == old.start && new.number() > old.number());
        }
    }
    assert_eq!(rig.openings(), openings);
}

#[test]
fn each_reading_has_the_same_owners_so_that_a_scrape_encodes_none_again() {
    let mut rig = Rig::with_clock("");
    let mut owners = || {
        let blocks = rig.read().0.remove(0).blocks;
        Vec::from_iter(blocks.iter().filter_map(|block| block.owner.clone()))
    };
    let (first, second) = (owners(), owners());
    assert!(first.iter().any(|owner| &*owner.path == "/"));
    assert!(first.iter().any(|owner| owner.path.ends_with("a.service")));
    let addresses = |owners: &[_]| Vec::from_iter(owners.iter().map(Arc::as_ptr));
    assert_eq!(addresses(&first), addresses(&second));
}

#[test]
fn an_event_that_is_added_to_a_group_leaves_the_others_totals() {
    let mut rig = Rig::with_clock("");
    pause(200);
    let before = rig.read();
    let group = format!("{{{}}}", CLOCK.replace("[cpu-clock]", "[cs, cpu-clock]"));
    rig.counting.apply(&config(&group, ""));
    let after = rig.read();
    for family in [Family::CpuEvents, Family::CgroupEvents] {
        let old = before.find(family, "event", "cpu-clock").unwrap();
        let new = after.find(family, "event", "cpu-clock").unwrap();
        let added = after.find(family, "event", "cs").unwrap();
        assert!(new.start == old.start && added.start > old.start);
        assert!(new.number().unwrap() - added.number().unwrap() >= old.number().unwrap());
    }
}

#[test]
fn a_reload_without_descriptors_takes_whole_leaves_nothing_open_and_recovers() {
    let mut rig = Rig::with_clock("");
    *rig.machine.refuse.lock() = |_| Some(libc::EMFILE);
    rig.counting
        .apply(&config("{name: new, events: cs, per: cpu}", ""));
    let refused = rig.read();
    assert_eq!(refused.0.len(), 1);
    assert_eq!(&*refused.0[0].source.name, "new");
    assert_eq!(refused.state(), State::Failed);
    let in_groups = rig.machine.events(|event| event.attr.read_format > 1);
    assert!(in_groups.is_empty());

    *rig.machine.refuse.lock() = |_| None;
    rig.read_until("the new group", |reading| {
        reading.state() == State::Ok && reading.find(Family::CpuEvents, "event", "cs").is_some()
    });
    rig.counting.apply(&config("", ""));
    assert!(rig.machine.events(|_| true).is_empty());
}

#[test]
fn duration_time_leaves_out_a_pause() {
    let mut rig = Rig::with_clock("");
    rig.read();
    pause(1000);
    rig.counting.pause(true);
    pause(1000);
    let paused = rig.read();
    rig.counting.pause(false);
    rig.read();
    pause(1000);
    let resumed = rig.read();
    for reading in [paused, resumed] {
        for path in ["/", "/system.slice/a.service"] {
            let cpus = reading.number(Family::Derived, "cgroup", path).unwrap();
            assert_near(path, cpus, 2.0, 0.1);
        }
    }
}

#[test]
fn duration_time_leaves_out_the_time_before_a_cgroup_was_opened() {
    let mut rig = Rig::with_clock("cgroups: {exclude: /system.slice/a.service}");
    rig.read();
    pause(1000);
    rig.tree.cgroup("/system.slice/new.service");
    rig.counting.apply(&config(&format!("{{{CLOCK}}}"), ""));
    let first = rig.read();
    pause(1000);
    let second = rig.read();
    for unit in ["a.service", "new.service"] {
        assert_eq!(first.number(Family::Derived, "unit", unit), None);
        let cpus = second.number(Family::Derived, "unit", unit).unwrap();
        assert_near(unit, cpus, 2.0, 0.1);
    }
}

#[test]
fn an_old_cgroup_that_is_selected_late_is_not_taken_for_busy() {
    let limit = "limits: {cgroups: 1}";
    let mut rig = Rig::with_clock(&format!("{limit}\ncgroups: {{exclude: /*/old.service}}"));
    let hour = "usage_usec 3600000000\n";
    rig.tree
        .file("cgroup/system.slice/old.service/cpu.stat", hour);
    rig.read();
    rig.counting.apply(&config(&format!("{{{CLOCK}}}"), limit));
    let reading = rig.read();
    let is_counted = |unit| reading.find(Family::CgroupEvents, "unit", unit).is_some();
    assert!(is_counted("a.service") && !is_counted("old.service"));
}

#[test]
fn a_starved_event_is_tried_now_and_then_and_counts_once_it_gets_a_counter() {
    let machine = Machine::new(2, healthy);
    machine.pinned.store(2, Ordering::Relaxed);
    let config = config("{name: g, events: [cycles, cs], per: cpu}", "");
    let mut rig = Rig::new(Tree::arm(1, capture::MIDR), machine, &config);
    let before = rig.read();
    assert_eq!(before.state(), State::Degraded);
    let openings = rig.openings();
    until("an attempt", || {
        rig.reconcile();
        rig.openings() > openings
    });
    until("its end", || {
        rig.reconcile();
        rig.counting.due().is_none()
    });
    assert_eq!(rig.openings(), openings + 1, "only the starved event");

    rig.machine.pinned.store(0, Ordering::Relaxed);
    let after = rig.read_until("cycles", |reading| {
        reading.find(Family::CpuEvents, "event", "cycles").is_some()
    });
    assert_eq!(after.state(), State::Ok);
    let start = |reading: &Reading| {
        reading
            .find(Family::CpuEvents, "event", "cs")
            .unwrap()
            .start
    };
    assert_eq!(start(&after), start(&before));
}

#[test]
fn auto_moves_to_the_shared_engine_once_its_probe_passes() {
    let tree = Tree::arm(1, capture::MIDR);
    let cgroup = tree.cgroup("/system.slice/a.service");
    let config = config("{name: clock, events: [cpu-clock]}", "");
    // Nothing switches yet, so the probe gets no sample.
    let mut rig = Rig::new(tree, Machine::new(6, |_| 1.0), &config);
    let uses = |reading: &Reading, engine| {
        let info = reading.find(Family::GroupInfo, "engine", engine);
        info.is_some()
    };
    let before = rig.read();
    assert!(uses(&before, "kernel"));
    // The group is read while the probe is tried again, and goes on as it was when that fails.
    let machine = rig.machine.clone();
    let is_probe = |event: &FakeEvent| event.attr.samples(PERF_SAMPLE_CGROUP);
    let is_probing = || !machine.events(is_probe).is_empty();
    rig.read_until("another probe", |_| is_probing());
    assert!(uses(
        &rig.read_until("its end", |_| !is_probing()),
        "kernel"
    ));
    drop(machine);

    let machine = Arc::downgrade(&rig.machine);
    std::thread::spawn(move || {
        while let Some(machine) = machine.upgrade() {
            for event in machine.events(|event| event.attr.period > 0) {
                event.switch_from(&[cgroup]);
            }
            pause(1);
        }
    });
    let after = rig.read_until("the shared engine", |reading| uses(reading, "shared"));
    assert!(!uses(&after, "kernel"));
    let [old, new] = [&before, &after].map(|reading| {
        let total = reading.find(Family::CgroupEvents, "unit", "a.service");
        total.unwrap()
    });
    assert!(new.start == old.start && new.number() > old.number());
}

#[test]
fn a_core_type_that_was_offline_counts_once_it_is_online() {
    // Intel's PMUs list only their online CPUs, and Arm's list all.
    for listed_while_offline in ["", "2-3"] {
        let tree = Tree::x86("0-1", "GenuineIntel", 6, 0x97);
        tree.pmu("cpu_core", 4, "cpus=0-1", INTEL_CORE, "");
        let list_atoms = |tree: &Tree, cpus: &str| {
            tree.pmu("cpu_atom", 10, &format!("cpus={cpus}"), INTEL_CORE, "");
        };
        list_atoms(&tree, listed_while_offline);
        let config = config("{name: g, events: cycles, per: cpu}", "");
        let mut rig = Rig::new(tree, Machine::new(6, healthy), &config);
        let before = rig.read();
        assert!(before.find(Family::CpuEvents, "cpu", "2").is_none());
        list_atoms(&rig.tree, "2-3");
        rig.tree.file("sys/devices/system/cpu/online", "0-3");
        let after = rig.read_until("the other core type", |reading| {
            reading.find(Family::CpuEvents, "cpu", "3").is_some()
        });
        let start = |reading: &Reading| reading.find(Family::CpuEvents, "cpu", "0").unwrap().start;
        assert_eq!(start(&after), start(&before));
    }
}

/// Makes up a process that has one thread.
fn process(tree: &Tree, pid: u32, name: &str, started: u64) {
    let stat = format!("{pid} ({name}) S 0 {} {started} 0", "0 ".repeat(17));
    tree.file(&format!("proc/{pid}/stat"), &stat);
    tree.file(&format!("proc/{pid}/task/{pid}/stat"), &stat);
}

#[test]
fn a_chosen_pid_that_is_reused_is_not_counted_even_after_a_pause() {
    let tree = Tree::arm(1, capture::MIDR);
    process(&tree, 77, "chosen", 1000);
    let config = config("{name: g, events: cpu-clock, processes: 77}", "");
    let mut rig = Rig::new(tree, Machine::new(6, |_| 1.0), &config);
    let on_threads = |machine: &Machine| machine.events(|event| event.cpu.is_none()).len();
    assert_eq!(on_threads(&rig.machine), 2, "the clock and the switches");
    process(&rig.tree, 77, "stranger", 2000);
    until("its event to close", || {
        rig.reconcile();
        on_threads(&rig.machine) == 0
    });
    let total = rig.read().number(Family::ProcessEvents, "process", "77");
    rig.counting.pause(true);
    rig.counting.pause(false);
    assert_eq!(on_threads(&rig.machine), 0);
    let total_now = rig.read().number(Family::ProcessEvents, "process", "77");
    assert!(total.is_some() && total_now == total);
}

#[test]
fn process_names_are_bounded_and_the_rest_are_counted_as_dropped() {
    let tree = Tree::arm(1, capture::MIDR);
    for pid in 1..=1030 {
        process(&tree, pid, &format!("job-{pid}"), 1);
    }
    let config = config("{name: g, events: cpu-clock, processes: 'job-*'}", "");
    let reading = Rig::new(tree, Machine::new(6, |_| 1.0), &config).read();
    let dropped = reading.number(Family::Dropped, "reason", "process_limit");
    // Each scan counts the six again.
    assert!(dropped.is_some_and(|dropped| dropped % 6.0 == 0.0));
    assert_eq!(reading.state(), State::Degraded);
}
