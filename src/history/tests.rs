//! Made-up runs through the history and through comparisons, on a made-up clock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::*;
use crate::config::Config;
use crate::decode::folded;
use crate::host::Tree;
use crate::identity::Directory;
use crate::model::*;

const RUN_SECONDS: u64 = 10;
const FUNCTIONS: u32 = 3000;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + seconds)
}

fn configure(history: &mut History, text: &str, now: SystemTime) {
    let config = Config::parse(&format!("sessions: [{{name: s, kind: cpu}}]\n{text}")).unwrap();
    let session = config.sessions().next().unwrap().clone();
    history.configure(&config, &[("s".into(), session)], now);
}

fn history(text: &str) -> History {
    let mut history = History::new(Arc::new(Directory::new(Arc::new(Tree::of_recording()))));
    configure(&mut history, text, at(0));
    history
}

/// The run of this number, with so many random stacks in each of some cgroups.
fn run(number: u64, cgroups: &[&str], stacks: usize) -> FinishedRun {
    let mut rng = fastrand::Rng::with_seed(number);
    let function = |index| Function {
        name: format!("service::function_{index}").into(),
        module: "service".into(),
    };
    let frame = |function| Frame {
        function,
        address: 0x1000 + 64 * u64::from(function),
        ..Frame::default()
    };
    let mut run = FinishedRun {
        owners: vec![SampleOwner::default()],
        functions: (0..FUNCTIONS).map(function).collect(),
        frames: (0..FUNCTIONS).map(frame).collect(),
        ..FinishedRun::default()
    };
    run.method.rankings = vec![Ranking {
        by: "event",
        column: SAMPLES,
        sample_type: SampleType::SAMPLES,
    }];
    run.time.start = at(number * RUN_SECONDS);
    run.time.duration = Duration::from_secs(RUN_SECONDS);
    for cgroup in cgroups {
        let owner = OwnerId(run.owners.len() as u32);
        run.owners.push(SampleOwner {
            cgroup: Some((*cgroup).into()),
            processor: None,
        });
        for _ in 0..stacks {
            let stack: Arc<[u32]> = (0..rng.usize(1..30))
                .map(|_| rng.u32(..FUNCTIONS))
                .collect();
            let samples = rng.u64(1..4);
            run.samples += samples;
            run.stacks.push(StackSamples {
                owner,
                thread: None,
                own: stack[0],
                stack,
                weights: [samples, 0, 0, 0, 0, 0],
                levels: None,
                reason: None,
            });
        }
    }
    run
}

fn add(history: &mut History, run: &FinishedRun) {
    history.add("s", run, run.time.end());
}

fn intervals(history: &History) -> Vec<Arc<Interval>> {
    history.contents().sessions["s"].intervals.clone()
}

fn samples_of(run: &FinishedRun, cgroup: &str) -> u64 {
    let is_its_own =
        |one: &&StackSamples| run.owners[one.owner.index()].cgroup.as_deref() == Some(cgroup);
    let own = run.stacks.iter().filter(is_its_own);
    own.map(|one| one.weights[SAMPLES]).sum()
}

fn merged(history: &History, from: u64, until: u64) -> Option<FinishedRun> {
    let span = TimeSpan {
        from: at(from),
        until: at(until),
    };
    merge_stacks(&span.select(&intervals(history)), &Filter::of_cgroup("/"))
}

#[test]
fn an_hour_of_a_busy_node_stays_within_its_memory_and_keeps_each_cgroups_total() {
    const MEMORY: usize = 2 << 20;
    let mut history = history("history: {memory: 2MiB}\ncgroups: {include: '/*'}");
    let cgroups = ["/web", "/batch", "/database"];
    let mut totals = [0; 3];
    let mut unmerged_bytes = 0;
    for number in 0..360 {
        let run = run(number, &cgroups, 60);
        unmerged_bytes += history.add("s", &run, run.time.end()).unwrap().bytes();
        assert!(history.bytes() <= MEMORY, "after {number} runs");
        for (total, cgroup) in totals.iter_mut().zip(cgroups) {
            *total += samples_of(&run, cgroup);
        }
    }
    assert!(unmerged_bytes > 3 * MEMORY, "{unmerged_bytes}");
    let hour = merged(&history, 0, 3600).unwrap();
    assert_eq!(cgroups.map(|cgroup| samples_of(&hour, cgroup)), totals);
    assert_eq!((hour.time.start, hour.time.end()), (at(0), at(3600)));
    assert_eq!((hour.detail, history.lost), (Detail::Coarse, 0));

    let last = merged(&history, 3590, 3600).unwrap();
    assert_eq!((last.time.start, last.detail), (at(3590), Detail::Whole));
    assert!(intervals(&history)[0].time.duration > last.time.duration);
}

#[test]
fn spans_that_meet_share_no_run_and_say_what_they_cover() {
    let mut history = history("");
    let runs = [0, 1, 2, 5].map(|number| run(number, &["/web"], 5));
    for run in &runs {
        add(&mut history, run);
    }
    let (before, after) = (
        merged(&history, 0, 17).unwrap(),
        merged(&history, 17, 99).unwrap(),
    );
    assert_eq!(before.samples, runs[0].samples + runs[1].samples);
    assert_eq!(after.samples, runs[2].samples + runs[3].samples);
    assert_eq!((after.time.start, after.time.end()), (at(20), at(60)));
    assert_eq!(after.time.covered(), Duration::from_secs(20));
    assert_eq!(merged(&history, 11, 12).unwrap().samples, runs[1].samples);
    assert!(merged(&history, 31, 49).is_none());
}

#[test]
fn a_run_comes_back_with_its_threads_files_and_own_frames() {
    let mut run = run(0, &["/web", "/batch"], 40);
    let in_a_file = |frame: &Frame| Frame {
        offset: Some(4),
        mangled: Some(format!("_Z{}", frame.function).into()),
        path: Some(format!("/lib/{}.so", frame.function % 3).into()),
        build_id: frame.function.is_multiple_of(2).then(|| "abcd".into()),
        ..frame.clone()
    };
    run.frames = run.frames.iter().map(in_a_file).collect();
    for (index, samples) in (0..).zip(&mut run.stacks) {
        samples.own = samples.stack[index as usize % samples.stack.len()];
        samples.thread = (index % 4 > 0).then(|| {
            Arc::new(Thread {
                tid: index % 4,
                ..Thread::default()
            })
        });
    }
    let spelt_out = |run: &FinishedRun| {
        let frame = |index: &u32| {
            let mut frame = run.frames[*index as usize].clone();
            let function = &run.functions[std::mem::take(&mut frame.function) as usize];
            format!("{function:?} {frame:?}")
        };
        let line = |one: &StackSamples| {
            let stack = Vec::from_iter(one.stack.iter().chain([&one.own]).map(frame));
            let owner = &run.owners[one.owner.index()];
            format!("{owner:?} {:?} {:?} {stack:?}", one.thread, one.weights)
        };
        let mut lines = Vec::from_iter(run.stacks.iter().map(line));
        lines.sort();
        lines
    };
    let mut history = history("cgroups: {include: '/*'}");
    add(&mut history, &run);
    assert_eq!(
        spelt_out(&merged(&history, 0, 10).unwrap()),
        spelt_out(&run)
    );
}

/// One sample of one Python function at line 7 of a source file, which waited 100 cycles for memory.
fn run_in_source_file(file: &str, instruction: Option<&str>) -> FinishedRun {
    let mut run = run(0, &["/web"], 1);
    let frame = Frame {
        kind: FrameKind::Runtime,
        address: 7,
        lines: vec![Line {
            file: Some(file.into()),
            ..Line::default()
        }],
        instruction: instruction.map(Text::from),
        ..Frame::default()
    };
    let mut waits = LevelWaits::default();
    waits.record(Level::Dram, 100);
    run.frames = [frame].into();
    run.stacks[0] = StackSamples {
        stack: [0].into(),
        own: 0,
        weights: [1, 0, 0, 0, 0, 0],
        levels: waits.to_sparse(),
        ..run.stacks[0].clone()
    };
    run
}

#[test]
fn a_merge_adds_up_equal_frames_with_their_waits_and_keeps_source_files_apart() {
    let mut merge = BoundedMerge::default();
    for (file, instruction) in [("a.py", None), ("b.py", None), ("a.py", Some("nop"))] {
        merge.add(
            &run_in_source_file(file, instruction),
            &Filter::of_cgroup("/"),
        );
    }
    let whole = merge.finish().unwrap();
    let rows = whole.stacks.iter().map(|one| {
        let frame = &whole.frames[one.own as usize];
        let mut waits = LevelWaits::default();
        waits.add(one.levels.as_ref().unwrap());
        (
            frame.lines[0].file.as_deref().unwrap(),
            frame.instruction.as_deref(),
            one.weights[SAMPLES],
            waits.0[Level::Dram as usize].cycles,
        )
    });
    assert_eq!(
        Vec::from_iter(rows),
        [("a.py", Some("nop"), 2, 200), ("b.py", None, 1, 100)]
    );
    assert_eq!(whole.functions.len(), 1);
}

#[test]
fn a_merge_turns_coarse_only_if_its_distinct_stacks_do_not_fit() {
    const LIMIT: usize = 2 << 20;
    let merged = |seed: fn(u64) -> u64| {
        let mut merge = BoundedMerge::within(LIMIT);
        let mut samples = 0;
        for number in 0..40 {
            let run = run(seed(number), &["/web"], 500);
            samples += run.samples;
            merge.add(&run, &Filter::of_cgroup("/"));
        }
        let whole = merge.finish().unwrap();
        assert_eq!(samples_of(&whole, "/web"), samples);
        assert!(whole.bytes() <= LIMIT);
        whole.detail
    };
    assert_eq!(merged(|_| 0), Detail::Whole);
    assert_eq!(merged(|number| number), Detail::Coarse);
}

#[test]
fn runs_go_after_keep_and_no_memory_keeps_none() {
    let mut brief = history("history: {keep: 1m}");
    let mut none = history("history: {memory: 0}");
    for number in 0..20 {
        add(&mut brief, &run(number, &["/web"], 5));
        add(&mut none, &run(number, &["/web"], 5));
    }
    assert_eq!(intervals(&brief)[0].time.start, at(140));
    brief.fit(at(300));
    assert_eq!((brief.bytes(), none.bytes()), (0, 0));
}

#[test]
fn a_cgroup_that_a_reload_excludes_leaves_the_history() {
    let mut history = history("cgroups: {include: '/*'}");
    let run = run(0, &["/web", "/secret"], 5);
    add(&mut history, &run);
    configure(
        &mut history,
        "cgroups: {include: '/*', exclude: /secret}",
        at(10),
    );
    let kept = merged(&history, 0, 10).unwrap();
    assert_eq!(samples_of(&kept, "/secret"), 0);
    assert_eq!(samples_of(&kept, "/web"), samples_of(&run, "/web"));
    let cgroups = history.contents().cgroups;
    assert_eq!(
        Vec::from_iter(cgroups.iter().map(|one| &*one.path)),
        ["/web"]
    );
}

/// So many samples, drawn at random from 200 functions. `function_7` has its weight times the factor.
fn sampled(seed: u64, samples: usize, factor: usize) -> Profile {
    let weight = |index: usize| (1 + 200 / (index + 1)) * if index == 7 { factor } else { 1 };
    let urn = Vec::from_iter((0..200).flat_map(|index| std::iter::repeat_n(index, weight(index))));
    let mut rng = fastrand::Rng::with_seed(seed);
    let line = |_| format!("main;function_{} 1\n", urn[rng.usize(..urn.len())]);
    folded::parse(&(0..samples).map(line).collect::<String>()).unwrap()
}

fn grown(old: Profile, new: Profile) -> Vec<String> {
    let comparison = Comparison::new(old, new, Normalization::Share).unwrap();
    let changes = comparison.changes.iter();
    let grown = changes.filter(|change| change.verdict == Verdict::Grew);
    let name = |change: &Change| {
        comparison.new.functions[change.function as usize]
            .name
            .to_string()
    };
    grown.map(name).collect()
}

#[test]
fn noise_is_not_growth_and_a_slower_function_is() {
    let mut false_alarms = 0;
    for seed in 0..50 {
        let samples = [100, 1000, 5000][seed as usize % 3];
        false_alarms += grown(sampled(seed, 2000, 1), sampled(100 + seed, samples, 1)).len();
    }
    assert!(false_alarms <= 1, "{false_alarms}");
    assert_eq!(
        grown(sampled(1, 5000, 1), sampled(2, 5000, 3)),
        ["function_7"]
    );
}

#[test]
fn a_function_is_matched_across_builds_whatever_the_compiler_called_its_copy() {
    let old = "parse.isra.0 500\nsend(int) [clone .cold] 500\nnginx+0x4a2f0 500\nv1.2 500";
    let new = "parse.constprop.3 500\nsend(int) 500\nnginx+0x4b000 500\nv1.3 500";
    let [old, new] = [old, new].map(|text| folded::parse(text).unwrap());
    assert_eq!(grown(old, new), ["v1.3"]);
}
