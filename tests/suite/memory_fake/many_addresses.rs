//! Runs that hit more addresses than get a cell each.

use serde_json::Value;

use super::*;

const L1: u8 = 0x0;
const DRAM: u8 = 0xE;
/// An AUX buffer holds this many records.
const AT_ONCE: u64 = 500;
const ADDRESSES: u64 = 10_000;

#[test]
fn every_sample_keeps_its_function_and_level_and_a_late_hot_address_its_instruction() {
    let program = build("wide", "wide.c", r#"cc -O1 -pie -fPIE -o "$out" "$in""#);
    let tree = Tree::arm(1, capture::MIDR);
    tree.spe(0, "0")
        .thread(30, 30, WEB.1, &program)
        .thread(40, 40, DB.1, &program);
    let session = "{kind: memory, duration: 1h, every: 1h, cpu_budget: 100%}";
    let rig = Rig::new(tree, session, |_| ());
    let load = |function: &str, thread, source, latency| Spe {
        pc: BASE + symbol(&program, function).0,
        context: Some(thread),
        source: Some(source),
        latency,
        ..Spe::default()
    };
    // The two threads take turns record by record.
    let (mut near, mut far) = (load("first", 30, L1, 5), load("second", 40, DRAM, 300));
    for _ in 0..2 * ADDRESSES / AT_ONCE {
        rig.trace(0, 0, |ticks| {
            let mut records = Vec::new();
            for offset in 0..AT_ONCE / 2 {
                for load in [&near, &far] {
                    let pc = load.pc + 4 * offset;
                    Spe { pc, ticks, ..*load }.write(&mut records);
                }
            }
            records
        });
        near.pc += 4 * AT_ONCE / 2;
        far.pc += 4 * AT_ONCE / 2;
    }
    let hot = load("third", 30, DRAM, 200);
    let pc = hot.pc + 64;
    rig.trace(0, 0, |ticks| Spe { pc, ticks, ..hot }.times(50));
    rig.agent.commands.send(Command::Pause).unwrap();
    let metrics = rig.after_samples(2 * ADDRESSES as usize + 50);

    assert_eq!(metrics.get("session_named_ratio", &[]), 1.0);
    assert_eq!(metrics.dropped("address_limit"), 0.0);
    assert!(metrics.dropped("instruction_limit") > ADDRESSES as f64);
    let stacks = rig.agent.text("/profiles/memory?format=stacks");
    let stacks: Value = serde_json::from_str(&stacks).unwrap();
    let hottest = stacks["details"].as_array().unwrap();
    for (cgroup, name, level, samples, latency) in [
        (WEB, "first", "l1", ADDRESSES, 5),
        (DB, "second", "dram", ADDRESSES, 300),
        (WEB, "third", "dram", 50, 200),
    ] {
        let labels = [cgroup, ("function", name)];
        assert_eq!(metrics.get("hot_function_samples", &labels), samples as f64);
        let function = hottest.iter().find(|one| one["name"] == name).unwrap();
        let expected =
            serde_json::json!([{"level": level, "samples": samples, "cycles": samples * latency}]);
        assert_eq!(function["levels"], expected);
        if name == "third" {
            let address = &function["addresses"][0];
            assert_eq!(address["offset"], 64);
            assert_eq!(address["weight"], samples * latency);
        }
    }
}
