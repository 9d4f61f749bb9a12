//! SPE bytes and recordings, judged by perf.

use std::collections::BTreeMap;

use pmuscope::decode::spe::{Decoder, Field, Packet, packet};

use crate::support::capture::{Capture, SHARED_LINE, Truth};
use crate::support::*;

fn number(text: &str) -> u64 {
    pmuscope::syntax::number(text).unwrap()
}

/// Checks one packet against perf's words for it.
fn assert_packet(found: Packet, words: &[&str]) {
    const EVENTS: [&str; 11] = [
        "EXCEPTION-GEN",
        "RETIRED",
        "L1D-ACCESS",
        "L1D-REFILL",
        "TLB-ACCESS",
        "TLB-REFILL",
        "NOT-TAKEN",
        "MISPRED",
        "LLC-ACCESS",
        "LLC-REFILL",
        "REMOTE-ACCESS",
    ];
    let address = |value: u64| value & ((1 << 56) - 1);
    let agrees = match (found, words) {
        (Packet::Padding, ["PAD"]) | (Packet::End, ["END"]) | (Packet::Bad, ["Bad", ..]) => true,
        (Packet::Value(Field::Pc, value), ["PC", at, level, _])
        | (Packet::Value(Field::Target, value), ["TGT", at, level, _]) => {
            address(value) == number(at) && *level == format!("el{}", value >> 61 & 3)
        }
        (Packet::Value(Field::Physical, value), ["PA", at, ..]) => address(value) == number(at),
        (Packet::Value(Field::Virtual, value), ["VA", text])
        | (Packet::Value(Field::Time, value), ["TS", text])
        | (Packet::Value(Field::Context, value), ["CONTEXT", text, _])
        | (Packet::Value(Field::DataSource, value), ["DATA-SOURCE", text])
        | (Packet::Value(Field::Total, value), ["LAT", text, "TOT"])
        | (Packet::Value(Field::Issue, value), ["LAT", text, "ISSUE"])
        | (Packet::Value(Field::Translation, value), ["LAT", text, "XLAT"]) => {
            value == number(text)
        }
        (Packet::Unused, ["LAT", _]) => true,
        (Packet::Value(Field::Events, value), ["EV", names @ ..]) => EVENTS
            .iter()
            .enumerate()
            .all(|(bit, name)| names.contains(name) == (value >> bit & 1 == 1)),
        (Packet::Value(Field::Operation, value), [class, ..]) => {
            *class == [["LD", "ST"][(value >> 8 & 1) as usize], "B"][(value & 3) as usize - 1]
        }
        _ => false,
    };
    assert!(agrees, "{found:x?} is not {words:?}");
}

#[test]
fn every_excerpt_decodes_as_perf_says() {
    need!("data");
    for name in [
        "arm_load_pa_fragment",
        "arm_wperf_end",
        "arm_wperf_ts",
        "quipper_el2_ctx",
        "hiperf_56B_ctx_DAMAGED",
    ] {
        let (bytes, listing) = (
            std::fs::read(data(&format!("spe/{name}.bin"))).unwrap(),
            std::fs::read_to_string(data(&format!("spe/{name}.perf-D.txt"))).unwrap(),
        );
        // The PCs of the records that perf shows whole: one PC, no bad packet, and an end.
        let (mut whole, mut pc, mut sound) = (Vec::new(), None, true);
        for line in listing.lines().skip(1).filter(|line| !line.is_empty()) {
            let words: Vec<_> = line[62..].split_whitespace().collect();
            // perf pads its data with zeros to whole words.
            assert_packet(
                packet(
                    &[&bytes[..], &[0; 8]].concat()
                        [usize::from_str_radix(&line[3..11], 16).unwrap()..],
                )
                .unwrap()
                .0,
                &words,
            );
            match words[0] {
                "PC" => sound = pc.replace(number(words[1])).is_some() || sound,
                "Bad" => sound = false,
                "TS" | "END" => {
                    whole.extend(pc.take().filter(|_| std::mem::replace(&mut sound, true)))
                }
                _ => {}
            }
        }
        let (mut decoder, mut rest) = (Decoder::default(), &bytes[..]);
        assert_eq!(
            std::iter::from_fn(|| decoder.next(&mut rest))
                .map(|record| record.pc() & ((1 << 56) - 1))
                .collect::<Vec<_>>(),
            whole,
            "{name}"
        );
    }
}

fn capture(options: Capture) -> (tempfile::TempDir, String, Truth) {
    let folder = folder();
    let path = folder.path().join("perf.data");
    let truth = Capture {
        records: 40_000,
        program: work(),
        ..options
    }
    .write(&path);
    (folder, path.display().to_string(), truth)
}

fn sums<'a>(counts: impl IntoIterator<Item = (&'a str, u64)>) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::new();
    counts
        .into_iter()
        .filter(|(key, _)| !key.is_empty())
        .for_each(|(key, count)| *sums.entry(key.to_owned()).or_default() += count as f64);
    sums
}

/// One process's counts by function, and its loads by level.
fn ours(folder: &std::path::Path, path: &str, pid: u32) -> [BTreeMap<String, f64>; 2] {
    let metrics = replay(&[
        path,
        "--config",
        &write(
            folder.join("c.yaml"),
            format!("sessions: [{{kind: memory, processes: {pid}}}]"),
        ),
    ]);
    let mut functions = metrics.by("function", "hot_function_samples", &[]);
    assert_eq!(functions.remove("[other]"), Some(0.0));
    [
        functions,
        metrics.by("level", "memory_latency_cycles_count", &[("op", "load")]),
    ]
}

#[test]
fn a_capture_gives_the_counts_that_were_put_in() {
    for (context_packets, new_info) in [(true, false), (false, true)] {
        let (folder, path, truth) = capture(Capture {
            context_packets,
            new_info,
            ..Capture::default()
        });
        for pid in [100, 200, 300] {
            let own = || truth.iter().filter(|(key, _)| key.0 == pid);
            assert_eq!(
                ours(folder.path(), &path, pid),
                [
                    sums(own().map(|(key, count)| (key.1, *count))),
                    sums(own().map(|(key, count)| (key.2, *count)))
                ]
            );
        }
    }
}

#[test]
fn a_capture_gives_perf_reports_counts_by_function_thread_and_level() {
    need!("perf");
    for context_packets in [true, false] {
        let (folder, path, _) = capture(Capture {
            context_packets,
            ..Capture::default()
        });
        for (pid, threads) in [(100, "100"), (200, "200,201"), (300, "300")] {
            let report = |options: &str| {
                let rows = shell(&format!(
                    "perf report -f -i {path} --itrace=M --stdio -n -q -t ';' --tid {threads} {options}"
                ));
                let row = |line: &str| {
                    line.split(';')
                        .map(|field| field.trim().to_owned())
                        .collect::<Vec<_>>()
                };
                rows.lines()
                    .filter(|line| line.contains(';'))
                    .map(row)
                    .map(|row| (row[2].clone(), row[1].parse().unwrap()))
                    .collect::<Vec<(String, u64)>>()
            };
            let level = |name: &str| {
                [("L1", "l1"), ("L2", "l2"), ("L3", "l3"), ("RAM", "dram")]
                    .into_iter()
                    .find(|pair| name.contains(pair.0))
                    .map_or("", |pair| pair.1)
            };
            let (functions, levels) = (
                report("--sort sym,pid"),
                report("--mem-mode --sort mem,pid"),
            );
            let theirs = [
                sums(
                    functions
                        .iter()
                        .map(|(name, count)| (name.trim_start_matches("[.] "), *count)),
                ),
                sums(levels.iter().map(|(name, count)| (level(name), *count))),
            ];
            assert_eq!(
                ours(folder.path(), &path, pid),
                theirs,
                "process {pid}, context packets: {context_packets}"
            );
        }
    }
}

#[test]
fn a_period_below_the_chips_least_is_reported_as_the_driver_raised_it() {
    for (asked, used) in [(300, 1024.0), (5000, 4864.0)] {
        let (_folder, path, _) = capture(Capture {
            new_info: true,
            period: Some(asked),
            ..Capture::default()
        });
        assert_eq!(replay(&[&path]).get("session_period", &[]), used);
    }
}

#[test]
fn cachelines_show_false_sharing() {
    let (_folder, path, truth) = capture(Capture {
        false_sharing: true,
        ..Capture::default()
    });
    let listing = pmuscope(&["replay", &path, "--cachelines"]).1;
    let rows: Vec<_> = listing
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let (stores, loads) = (truth[&(200, "alpha", "")], truth[&(200, "beta", "l2")]);
    assert_eq!(
        rows[0],
        format!("cache line {SHARED_LINE:#x} (pid 200): {loads} contended hits")
    );
    assert_eq!(
        rows[2..],
        [
            format!("0x0 store {stores} 0 alpha+0x4 (work)"),
            format!("0x18 load {loads} {loads} beta+0x8 (work)")
        ]
    );
}

#[test]
fn prometheus_ingests_the_native_histogram() {
    need!("prometheus");
    let (_folder, path, truth) = capture(Capture::default());
    let agent = Agent::replaying(&path, "");
    let prometheus = Prometheus::scraping(&[agent.address()], true, &[]);
    let loads = r#"sum(pmuscope_memory_latency_cycles{op="load"})"#;
    assert_eq!(
        prometheus.value(&format!("histogram_count({loads})")),
        truth
            .iter()
            .filter(|(key, _)| !key.2.is_empty())
            .map(|(_, count)| *count as f64)
            .sum::<f64>()
    );
    // Of seven loads, two take 6 cycles, two 20, two 90 and one 300. A bucket is 9% wide.
    for (quantile, cycles) in [(0.2, 6.0), (0.5, 20.0), (0.7, 90.0), (0.99, 300.0)] {
        assert_near(
            "the quantile",
            prometheus.value(&format!("histogram_quantile({quantile}, {loads})")),
            cycles,
            0.091,
        );
    }
}
