use std::sync::Arc;
use std::time::SystemTime;

use super::*;
use crate::model::{Block, Family, Histogram, Labels, Owner, Scale, Series, Tier, Value};

fn text(series: Vec<Series>, node: Labels, owner: Option<Owner>, format: Format) -> String {
    let mut snapshot = Snapshot::new(node, []);
    let mut block = Block::unowned(Tier::Counts, series);
    block.owner = owner.map(Arc::new);
    snapshot.blocks.push(Arc::new(block));
    let mut body = Vec::new();
    write(&mut body, &snapshot, format).unwrap();
    String::from_utf8(body).unwrap()
}

fn samples(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn a_label_from_outside_stays_one_value_before_those_of_the_cgroup_and_the_node() {
    let labels = Labels::new(&[("function", "a\\\"b\"\n,é")]);
    let owner = Owner {
        path: "/c".into(),
        labels: Labels::new(&[("cgroup", "/c")]),
    };
    let series = vec![Series::gauge(Family::HotShare, labels, 0.25)];
    let node = Labels::new(&[("node", "n")]);
    assert_eq!(
        samples(&text(series, node, Some(owner), Format::Classic)),
        [r#"pmuscope_hot_function_share_ratio{function="a\\\"b\"\n,é",cgroup="/c",node="n"} 0.25"#]
    );
}

#[test]
fn every_number_reads_back_as_itself() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut numbers = vec![
        0.0,
        -3.0,
        1e18,
        2e19,
        -2e19,
        f64::INFINITY,
        f64::NEG_INFINITY,
    ];
    numbers.extend((0..2000).map(|_| f64::from_bits(rng.u64(..))));
    numbers.extend((0..2000).map(|_| (rng.u64(..) >> rng.u32(0..64)) as f64));
    numbers.push(f64::NAN);
    let gauge = |number: &f64| Series::gauge(Family::Derived, Labels::default(), *number);
    let series = numbers.iter().map(gauge).collect();
    let text = text(series, Labels::default(), None, Format::Classic);
    let lines = samples(&text);
    assert_eq!(lines.len(), numbers.len());
    for (line, number) in lines.iter().zip(numbers) {
        let read: f64 = line["pmuscope_derived ".len()..].parse().unwrap();
        assert!(read == number || read.is_nan() && number.is_nan(), "{line}");
    }
    assert_eq!(
        lines[5..7],
        ["pmuscope_derived +Inf", "pmuscope_derived -Inf"]
    );
}

/// A store may keep `le` as text, so another spelling would be another series.
#[test]
fn the_bounds_of_buckets_keep_their_released_spelling() {
    let seconds = "0.000256 0.001024 0.004096 0.016384 0.065536 0.262144 1.048576 4.194304 +Inf";
    for (family, scale, format, expected) in [
        (
            Family::SyscallLatency,
            Scale::Nanoseconds,
            Format::Classic,
            format!("4e-06 1.6e-05 6.4e-05 {seconds}"),
        ),
        (
            Family::SyscallLatency,
            Scale::Nanoseconds,
            Format::OpenMetrics,
            format!("0.000004 0.000016 0.000064 {seconds}"),
        ),
        (
            Family::MemoryLatency,
            Scale::Cycles,
            Format::Classic,
            "8 16 32 64 128 256 512 1024 2048 4096 +Inf".into(),
        ),
        (
            Family::MemoryLatency,
            Scale::Cycles,
            Format::OpenMetrics,
            "8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 +Inf".into(),
        ),
    ] {
        let series = vec![Series {
            family,
            labels: Labels::default(),
            value: Value::Histogram(Arc::new(Histogram::new(scale))),
            start: SystemTime::UNIX_EPOCH,
        }];
        let text = text(series, Labels::default(), None, format);
        let bounds: Vec<_> = text.split('"').skip(1).step_by(2).collect();
        assert_eq!(bounds.join(" "), expected);
    }
}

#[test]
fn no_help_text_needs_an_escape() {
    for family in Family::ALL {
        assert!(!family.help().contains(['\\', '"', '\n']), "{family:?}");
    }
}
