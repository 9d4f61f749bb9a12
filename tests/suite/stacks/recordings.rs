//! Recordings as people make them, judged by `perf report`.

use super::paths;
use crate::support::stacks::Stacks;
use crate::support::*;

/// The samples in each of the program's leaves, by `perf report` and then by us.
fn leaves(folder: &str, perf_input: &str, our_input: &str) -> [Vec<(String, f64)>; 2] {
    let report = shell(&format!(
        "cd {folder}; HOME=$PWD perf report -f -i {perf_input} --stdio -n -q --no-children -g none --sort sym \
         | awk '$3 == \"[.]\" && $4 ~ /^in_/ {{print $4, $2}}' | LC_ALL=C sort"
    ));
    let row = |line: &str| {
        let (name, count) = line.split_once(' ').unwrap();
        (name.to_owned(), count.parse().unwrap())
    };
    let metrics = Metrics::parse(&replay_in(
        folder,
        &format!("{our_input} --top 1000 --format prometheus"),
    ));
    let mut ours = metrics.by("function", "hot_function_samples", &[("module", "program")]);
    ours.retain(|name, _| name.starts_with("in_"));
    [
        report.lines().map(row).collect(),
        ours.into_iter().collect(),
    ]
}

fn replay_in(folder: &str, arguments: &str) -> String {
    shell(&format!(
        "cd {folder}; HOME=$PWD {} replay {arguments}",
        binary()
    ))
}

/// Records `paths all` into `perf.data` in a new folder, which is also perf's home.
fn record(options: &str) -> (tempfile::TempDir, String) {
    let folder = folder();
    let place = folder.path().display().to_string();
    shell(&format!(
        "cd {place}; cp {} program; HOME=$PWD perf record -q -e cpu-clock -F 999 {options} -o perf.data ./program all 2",
        paths("dynamic", "")
    ));
    (folder, place)
}

#[track_caller]
fn assert_as_perf_reports(folder: &str, our_input: &str) {
    let [perfs, ours] = leaves(folder, "perf.data", our_input);
    assert!(perfs.len() >= 4, "{perfs:?}");
    assert_eq!(ours, perfs);
}

#[test]
fn compressed_recordings_and_those_of_several_threads_give_what_perf_reports() {
    need!("root", "perf");
    for options in ["-z", "--threads", "--threads -z"] {
        let (_folder, place) = record(options);
        assert_as_perf_reports(&place, "perf.data");
    }
}

#[test]
fn copies_of_the_stack_are_unwound_whether_compressed_or_not() {
    need!("root", "perf");
    for options in ["", "-z", "--threads"] {
        let (_folder, place) = record(&format!("--call-graph dwarf,16384 {options}"));
        assert_as_perf_reports(&place, "perf.data");
        Stacks::parse(&replay_in(&place, "perf.data --format folded")).assert_all_paths();
    }
}

#[test]
fn a_gzipped_recording_is_read_from_a_file_and_from_a_pipe() {
    need!("root", "perf", "gzip");
    let (_folder, place) = record("-g");
    shell(&format!("gzip -k {place}/perf.data"));
    assert_as_perf_reports(&place, "perf.data.gz");
    assert_as_perf_reports(&place, "- <perf.data.gz");
}

#[test]
fn a_binary_that_survives_only_in_perfs_cache_is_named_and_unwound() {
    need!("root", "perf");
    let (_folder, place) = record("--call-graph dwarf");
    shell(&format!("rm {place}/program"));
    assert_as_perf_reports(&place, "perf.data");
    let stacks = Stacks::parse(&replay_in(&place, "perf.data --format folded"));
    stacks.assert_path(&["main", "by_qsort", "by_compare", "in_qsort"]);
}

#[test]
fn a_damaged_compressed_recording_gives_what_lies_before_the_damage_and_its_offset() {
    need!("root", "perf");
    let (_folder, place) = record("-z -m 4");
    let path = format!("{place}/perf.data");
    let whole = replay(&[&path]).get("session_samples_total", &[]);
    let mut bytes = std::fs::read(&path).unwrap();
    let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    const COMPRESSED: u8 = 81;
    let records = std::iter::successors(Some(word(40)), |at| Some(at + (word(*at) >> 48)));
    let records = records.take_while(|at| *at < word(40) + word(48));
    let compressed: Vec<_> = records.filter(|at| bytes[*at] == COMPRESSED).collect();
    // Each begins with a block's header. Damage further in may pass, since zstd has no checksum here.
    let late = compressed[compressed.len() * 3 / 4] + 8;
    bytes[late..late + 3].fill(0xff);
    let (status, out, log) = pmuscope(&["replay", &write(&path, bytes), "--format", "prometheus"]);
    let part = Metrics::parse(&out).get("session_samples_total", &[]);
    assert!(
        status == 0 && log.contains("offset") && 0.0 < part && part < whole,
        "{log}"
    );
}
