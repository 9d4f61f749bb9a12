//! Contended cache lines in live sessions.

use serde_json::{Value, json};

use super::*;

/// Neoverse's data sources.
const PEER_CORE: u8 = 0x9;
const OTHER_SOCKET: u8 = 0xD;
const HEAP: u64 = 0x7f12_3456_7000;

/// It is loaded as one piece, so that its addresses are also its offsets in the file.
fn program() -> String {
    build(
        "sharing",
        "sharing.c",
        r#"cc -O1 -pie -fPIE -o "$out" "$in""#,
    )
}

fn address_of(name: &str) -> u64 {
    BASE + symbol(&program(), name).0
}

/// One run takes all the records, and ends at a pause.
fn rig_after(midr: u64, records: impl Fn(u64) -> Vec<u8>) -> Rig {
    let tree = Tree::arm(1, midr);
    tree.spe(0, "0").thread(30, 30, WEB.1, &program());
    let rig = Rig::new(
        tree,
        "{kind: memory, duration: 1h, every: 1h, cpu_budget: 100%}",
        |_| (),
    );
    rig.trace(0, 0, records);
    rig.agent.commands.send(Command::Pause).unwrap();
    rig.agent
        .scrape_until("the run", |metrics| metrics.runs("memory") == 1.0);
    rig
}

fn contention(rig: &Rig) -> Value {
    let stacks: Value =
        serde_json::from_str(&rig.agent.text("/profiles/memory?format=stacks")).unwrap();
    stacks["contention"].clone()
}

fn load(source: u8, address: u64, ticks: u64) -> Spe {
    Spe {
        pc: address_of("read_misses"),
        latency: 200,
        source: Some(source),
        context: Some(30),
        address,
        ticks,
        ..Spe::default()
    }
}

fn false_sharing(ticks: u64) -> Vec<u8> {
    let counters = address_of("counters");
    let store = Spe {
        pc: address_of("count_hit"),
        store: true,
        source: None,
        ..load(0, counters, ticks)
    };
    [
        load(PEER_CORE, counters + 0x18, ticks).times(40),
        store.times(25),
        load(OTHER_SOCKET, HEAP + 8, ticks).times(7),
        load(0, HEAP + 4096, ticks).times(100),
    ]
    .concat()
}

#[test]
fn a_line_has_its_functions_offsets_and_variable_and_no_address() {
    let rig = rig_after(capture::MIDR, false_sharing);
    let contention = contention(&rig);
    let summary = |line: &Value| {
        let uses = line["uses"].as_array().unwrap().iter();
        let uses = uses.map(|one| {
            json!([
                one["offset"],
                one["function"]["name"],
                one["store"],
                one["samples"],
                one["variable"]
            ])
        });
        json!([line["contended"], Vec::from_iter(uses)])
    };
    assert_eq!(
        Vec::from_iter(contention["lines"].as_array().unwrap().iter().map(summary)),
        [
            json!([
                40,
                [
                    [0, "count_hit", true, 25, "counters+0x0"],
                    [0x18, "read_misses", false, 40, "counters+0x18"]
                ]
            ]),
            json!([7, [[8, "read_misses", false, 7, null]]]),
        ]
    );
    let served = contention.to_string() + &rig.agent.text("/metrics");
    for address in [HEAP, address_of("counters")] {
        assert!(
            !served.contains(&address.to_string()) && !served.contains(&format!("{address:x}"))
        );
    }
}

#[test]
fn the_page_shows_the_lines() {
    need!("chromedriver");
    let rig = rig_after(capture::MIDR, false_sharing);
    let browser = crate::page::Browser::open(&rig.agent.url);
    browser.wait_for("#cachelines", "40 contended hits");
    browser.wait_for("#cachelines td", "counters+0x18");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_hottest_line_survives_a_flood_of_others_which_are_counted_as_dropped() {
    let rig = rig_after(capture::MIDR, |ticks| {
        let mut records = load(PEER_CORE, address_of("counters"), ticks).times(50);
        let mut other = load(PEER_CORE, HEAP, ticks);
        for _ in 0..2000 {
            other.address += 64;
            other.write(&mut records);
        }
        records
    });
    let contention = contention(&rig);
    let lines = contention["lines"].as_array().unwrap();
    assert_eq!((lines.len(), &lines[0]["contended"]), (16, &json!(50)));
    assert!(rig.agent.fresh().dropped("cacheline_limit") > 0.0);
}

#[test]
fn a_chip_that_cannot_tell_says_so() {
    let rig = rig_after(KUNPENG_920, |ticks| load(0, HEAP, ticks).times(3));
    assert!(
        contention(&rig)["absence"]
            .as_str()
            .unwrap()
            .contains("cannot be found")
    );
    assert!(!rig.agent.fresh().has("memory_contended_hits_total", &[]));
}
