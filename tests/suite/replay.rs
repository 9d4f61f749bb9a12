//! Real recordings, and damaged ones.

use crate::support::*;

fn recording(name: &str) -> String {
    data(&format!("perf/perf.data.{name}"))
        .display()
        .to_string()
}

#[test]
fn the_six_recordings_give_their_answers() {
    need!("data");
    let samples = |metrics: &Metrics| metrics.by("session", "session_samples_total", &[]);
    for (name, count) in [
        ("weight_struct", 14.0),
        ("branch-4.14", 13.0),
        ("callgraph-3.8", 1768.0),
        ("hybrid_topology", 7.0),
        ("piped.header_features_aligned-6.12", 9.0),
    ] {
        assert_eq!(
            samples(&replay(&[&recording(name)])),
            [("replay".to_owned(), count)].into(),
            "{name}"
        );
    }
    let loads = replay(&[&recording("weight_struct")]);
    let levels = loads.by(
        "level",
        "memory_latency_cycles_count",
        &[("op", "load"), ("cgroup", "/")],
    );
    assert_eq!(
        levels,
        [("l1", 4.0), ("lfb", 5.0), ("l2", 1.0), ("l3", 4.0)]
            .map(|(level, count)| (level.to_owned(), count))
            .into()
    );
    assert_eq!(loads.sum("memory_latency_cycles_sum", &[]), 1725.0);
    assert_near(
        "shares",
        loads.sum("hot_function_share_ratio", &[("by", "latency")]),
        1.0,
        1e-9,
    );
    let lost = replay(&[&recording("lost_samples-4.4")]);
    assert_eq!(
        (
            samples(&lost).len(),
            lost.sum("session_samples_total", &[]),
            lost.dropped("lost_samples")
        ),
        (3, 191.0, 2.0)
    );
    assert!(samples(&lost).contains_key("replay/cycles:pp"));
    let folded = pmuscope(&["replay", &recording("callgraph-3.8"), "--format", "folded"]).1;
    assert_eq!(
        folded
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>(),
        1768
    );
    assert!(
        folded.contains(';')
            && pmuscope(&["replay", &recording("weight_struct")])
                .1
                .contains("level=lfb")
    );
}

#[test]
fn a_pipe_is_read_and_several_files_add_up() {
    need!("data");
    let piped = shell(&format!(
        "cat {} | {} replay - --format prometheus",
        recording("piped.header_features_aligned-6.12"),
        binary()
    ));
    assert_eq!(
        Metrics::parse(&piped).get("session_samples_total", &[]),
        9.0
    );
    let twice = replay(&[&recording("weight_struct"), &recording("weight_struct")]);
    assert_eq!(
        (
            twice.sum("memory_latency_cycles_sum", &[]),
            twice.sum("hot_function_samples", &[("module", "[kernel]")])
        ),
        (3450.0, 18.0)
    );
}

#[test]
fn branches_agree_with_perf_report() {
    need!("data", "perf");
    let (path, metrics) = (
        recording("branch-4.14"),
        replay(&[&recording("branch-4.14")]),
    );
    let report = shell(&format!(
        "perf report -f -b -i {path} --stdio -n -q -t ';' --sort dso_from,mispredict"
    ));
    let rows: Vec<Vec<_>> = report
        .lines()
        .filter(|line| line.contains(';'))
        .map(|line| line.split(';').map(str::trim).collect())
        .collect();
    let theirs = |module: &str, kinds: &[&str]| {
        rows.iter()
            .filter(|row| row[2].contains(module) && kinds.contains(&row[3]))
            .map(|row| row[1].parse::<f64>().unwrap())
            .sum::<f64>()
    };
    for module in ["[kernel]", "ld-2.23.so", "libc-2.23.so"] {
        let name = module.trim_end_matches(']');
        assert_eq!(
            metrics.get(
                "hot_function_samples",
                &[("by", "taken"), ("module", module)]
            ),
            theirs(name, &["N", "Y"]),
            "{report}"
        );
        assert_near(
            module,
            metrics.get(
                "hot_function_share_ratio",
                &[("by", "mispredicts"), ("module", module)],
            ),
            theirs(name, &["Y"]) / theirs("", &["Y"]),
            1e-9,
        );
    }
}

#[test]
fn a_recording_is_never_named_from_another_binary() {
    need!("root", "perf");
    let folder = folder();
    let [program, path, symfs] = ["program", "perf.data", "symfs"]
        .map(|name| folder.path().join(name).display().to_string());
    // With a build id of its own, no cache of perf's has a copy.
    let recorded = build(
        "recorded",
        "work.c",
        r#"cc -O1 -fno-omit-frame-pointer -Wl,--build-id=0x5678567856785678567856785678567856785678 -o "$out" "$in""#,
    );
    shell(&format!(
        "cp {recorded} {program}; perf record -N -q -g -e cpu-clock -F 999 -o {path} {program} spin 0.5"
    ));
    let alpha = |more: &[&str]| {
        replay(&[&[&*path], more].concat()).sum("hot_function_samples", &[("function", "alpha")])
    };
    let theirs = shell(&format!(
        "perf report -f -i {path} --stdio -n -q --no-children -g none --sort sym | awk '$4 == \"alpha\" {{print $2}}'"
    ));
    assert_eq!(alpha(&[]), figure(&theirs, ""));
    assert!(
        pmuscope(&["replay", &path, "--format", "folded"])
            .1
            .contains("main;outer;alpha ")
    );
    let other = build(
        "other",
        "work.c",
        r#"cc -O1 -fno-omit-frame-pointer -Wl,--build-id=0x1234 -o "$out" "$in""#,
    );
    shell(&format!(
        "mkdir -p {symfs}; cp --parents {program} {symfs}; cp {other} {program}"
    ));
    assert!(alpha(&[]) == 0.0 && pmuscope(&["replay", &path]).2.contains("build id differs"));
    assert_eq!(alpha(&["--symfs", &symfs]), figure(&theirs, ""));
}

#[test]
fn kernel_addresses_are_named_only_on_the_recorded_kernel() {
    need!("root", "perf", "data");
    let named = |path: &str| {
        replay(&[path, "--top", "1000"])
            .all("hot_function_samples", &[("module", "[kernel]")])
            .iter()
            .any(|sample| sample.labels["function"] != "[unknown]")
    };
    let folder = folder();
    let path = folder.path().join("perf.data").display().to_string();
    shell(&format!(
        "perf record -N -q -e cpu-clock -o {path} {} faults 50000",
        work()
    ));
    assert!(named(&path) && !named(&recording("callgraph-3.8")));
}

#[test]
fn a_cut_or_garbled_recording_gives_what_was_readable_or_its_offset() {
    let folder = folder();
    let path = folder.path().join("perf.data");
    capture::Capture {
        records: 40_000,
        program: work(),
        ..Default::default()
    }
    .write(&path);
    let (whole, mut rng) = (std::fs::read(&path).unwrap(), fastrand::Rng::with_seed(1));
    let (status, out, log) = pmuscope(&["replay", &write(&path, &whole[..whole.len() / 2])]);
    assert!(
        status == 0 && out.contains("alpha") && log.contains("offset"),
        "{log}"
    );
    for round in 0..40 {
        let mut bytes = whole[..if round % 2 == 0 {
            rng.usize(..3000)
        } else {
            100_000
        }]
            .to_vec();
        (0..round % 2 * 12).for_each(|_| bytes[rng.usize(..2500)] = rng.u8(..));
        let (status, _, log) = pmuscope(&["replay", &write(&path, bytes)]);
        assert!(
            (status == 0 || status == 2) && log.contains("offset"),
            "{round}: {status} {log}"
        );
    }
    assert!(
        matches!(pmuscope(&["replay", "/nonexistent"]), (2, _, log) if log.contains("/nonexistent"))
    );
}
