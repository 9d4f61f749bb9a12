//! SPE without context packets, on a CPU whose records of switches would pass the overhead budget.

use pmuscope::model::Flag;

use super::*;

#[test]
fn spe_rests_where_switches_cost_too_much_and_its_counts_stay_near_the_truth() {
    let _alone = alone();
    let rig = Rig::spe(KUNPENG_920, "", |machine| {
        *machine.running.lock() = Some((10, 11));
    });
    let is_switches = |event: &FakeEvent| event.attr.has(Flag::ContextSwitch);
    let switches = (rig.machine).events(|event| is_switches(event) && event.cpu == Some(0));
    let (switches, busy_cpu) = (&switches[0], rig.event(SPE, 0));
    let miss = Spe {
        pc: at("alpha"),
        latency: 200,
        events: 0b11_0000_1000,
        ..Spe::default()
    };
    // A load every 50 µs, and as often a switch. At 500 ns each, and with its two records, that is 2% of the CPU.
    const GAP: u64 = 50_000;
    let play = |seconds: u64| {
        let mut time = now();
        let (mut truth, mut traced, end) = (0.0, 0.0, time + seconds * 1_000_000_000);
        while time < end {
            while now() < time {
                std::thread::yield_now();
            }
            // A slice is timed from its first record, and the fake is slow to enable the second of the two events.
            if switches.is_enabled() && busy_cpu.is_enabled() {
                let record = switches.fields().switch_to(&switches.attr, 10, 10);
                switches.write(&record);
                switches.write(&record);
                traced += 1.0;
            }
            let ticks = now() / NANOSECONDS_A_TICK;
            busy_cpu.trace(&Spe { ticks, ..miss }.times(1), 0);
            truth += 1.0;
            time += GAP;
        }
        (truth, traced)
    };
    let start = eventually("a rest", || {
        play(2);
        let metrics = rig.agent.scrape();
        let resting = metrics.sum("resting_cpus", &[]);
        (resting == 1.0)
            .then_some(metrics)
            .ok_or(resting.to_string())
    });
    let (mut truth, mut traced) = (0.0, 0.0);
    eventually("an estimate near the truth", || {
        let more = play(8);
        (truth, traced) = (truth + more.0, traced + more.1);
        let metrics = rig.agent.scrape();
        let ratio = (loads(&metrics, WEB, "dram") - loads(&start, WEB, "dram")) / truth;
        let is_near = (0.9..1.1).contains(&ratio);
        is_near.then_some(()).ok_or(ratio.to_string())
    });
    assert!(traced / truth < 0.5, "{traced} of {truth}");

    rig.agent.scrape_until("the rest's end", |metrics| {
        metrics.get("resting_cpus", &[]) == 0.0
    });
    let stores = || {
        let metrics = rig.agent.after_run("memory");
        metrics.sum("memory_operations_total", &[("op", "store"), WEB])
    };
    let store = Spe {
        store: true,
        ..miss
    };
    assert_eq!(stores(), 0.0);
    // The gauge is that of the last run's end, so the CPU may be resting still.
    eventually("an exact count", || {
        let before = stores();
        rig.trace(0, 0, |ticks| Spe { ticks, ..store }.times(7));
        let counted = stores() - before;
        (counted == 7.0).then_some(()).ok_or(counted.to_string())
    });
}
