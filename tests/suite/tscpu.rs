//! Folders of TS CPU slices, replayed and followed.

use std::io::Write;

use crate::support::*;

fn record(pc: u64, caller: u64, code: u64, count: u64) -> Vec<u8> {
    let mut words = [0; 38];
    (
        words[0], words[1], words[2], words[22], words[24], words[25],
    ) = (0xABAB_ABAB, 0xF00, caller, pc, code, count);
    records::bytes(&words)
}

fn events(metrics: &Metrics, device: &str, event: &str) -> f64 {
    metrics.sum(
        "tscpu_events_total",
        &[("device", device), ("event", event)],
    )
}

#[test]
fn both_layouts_give_their_listed_values() {
    need!("data");
    for (file, pc, cycles, instructions) in [
        ("304B", "0xffffff048008f4b4", 38_000.0, 3570.0),
        ("mdc_184B", "0xfb04e10", 768_000.0, 176_049.0),
    ] {
        let folder = folder();
        write(
            folder.path().join("tscpu.data.3.slice_0"),
            std::fs::read(data(&format!("tscpu/unit_test_values_{file}.bin"))).unwrap(),
        );
        let metrics = replay(&[folder.path().to_str().unwrap()]);
        assert_eq!(
            [
                events(&metrics, "3", "CPU_CYCLES"),
                events(&metrics, "3", "INST_RETIRED")
            ],
            [cycles, instructions]
        );
        assert_eq!(
            metrics.get(
                "hot_function_share_ratio",
                &[("device", "3"), ("function", pc)]
            ),
            1.0
        );
    }
}

#[test]
fn slices_are_read_in_numeric_order_and_named_by_the_firmware() {
    let (folder, [alpha, outer]) = (
        folder(),
        ["alpha", "outer"].map(|name| symbol(&work(), name).0 + 4),
    );
    let stream = [
        record(alpha, outer, 0x11, 30),
        record(1, 0, 0xED, 9),
        record(7, 0, 0x11, 10),
        record(7, 0, 0xD0, 5),
    ]
    .concat()
    .repeat(3);
    stream.chunks(300).enumerate().for_each(|(index, slice)| {
        _ = write(
            folder.path().join(format!("tscpu.data.0.slice_{index}")),
            slice,
        )
    });
    write(
        folder.path().join("tscpu.data.0.slice_1.complete"),
        record(7, 0, 0x11, 999),
    );
    let (path, firmware) = (folder.path().to_str().unwrap(), work());
    let metrics = replay(&[path, "--firmware", &firmware]);
    assert_eq!(
        [
            events(&metrics, "0", "CPU_CYCLES"),
            events(&metrics, "0", "0xd0"),
            metrics.dropped("bad_event_code")
        ],
        [120.0, 15.0, 3.0]
    );
    assert_eq!(
        metrics.get(
            "hot_function_share_ratio",
            &[("function", "alpha"), ("device", "0")]
        ),
        0.75
    );
    assert_eq!(
        pmuscope(&[
            "replay",
            path,
            "--firmware",
            &firmware,
            "--format",
            "folded"
        ])
        .1,
        "0x7 6\nouter;alpha 3\n"
    );
    assert_eq!(
        pmuscope(&["replay", crate::support::folder().path().to_str().unwrap()]).0,
        2
    );
}

#[test]
fn a_growing_folder_is_counted_once_through_a_pause_and_a_reload_and_never_written_to() {
    let folder = folder();
    let slices = folder.path().join("slices");
    let config = format!(
        "counters: []\nsessions: [{{kind: tscpu, path: {}, every: 200ms}}]\n",
        slices.display()
    );
    let agent = Agent::start(&config);
    agent.scrape_until("a complaint", |metrics| metrics.state("tscpu") == "failed");
    let append = |name: &str, bytes: &[u8]| {
        std::fs::create_dir_all(&slices).unwrap();
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(slices.join(format!("tscpu.data.{name}")))
            .unwrap()
            .write_all(bytes)
            .unwrap();
    };
    let (one, cycles) = (record(7, 0, 0x11, 10), |metrics: &Metrics| {
        [
            events(metrics, "0", "CPU_CYCLES"),
            events(metrics, "1", "CPU_CYCLES"),
        ]
    });
    append("0.slice_9", &[&one[250..], &one, &one[..100]].concat());
    agent.scrape_until("the first", |metrics| cycles(metrics) == [10.0, 0.0]);
    agent.reload(&format!("{config}paused: true\nlimits: {{series: 999}}"));
    append("0.slice_9", &one[100..200]);
    append("0.slice_10", &[&one[200..], &one].concat());
    append("1.slice_0", &one);
    agent.reload(&config);
    agent.scrape_until("the rest", |metrics| cycles(metrics) == [30.0, 10.0]);
    let metrics = agent.after_run("tscpu");
    assert_eq!(
        (
            cycles(&metrics),
            metrics.state("tscpu"),
            slices.read_dir().unwrap().count()
        ),
        ([30.0, 10.0], "ok".into(), 3)
    );
}
