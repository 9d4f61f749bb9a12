//! Servers as Debian ships them: stripped, and without frame pointers.

use std::collections::BTreeMap;
use std::path::Path;

use pmuscope::config::Config;
use pmuscope::model::{FrameKind, SAMPLES};
use pmuscope::sample::Replay;

use super::Rig;
use crate::support::servers::Server;
use crate::support::stacks::Stack;
use crate::support::*;

/// The file and the address of each user frame, the innermost first, with the samples that have them.
type UserStacks = BTreeMap<Vec<(String, u64)>, u64>;

fn our_stacks(recording: &Path) -> UserStacks {
    let replay = Replay {
        paths: &[recording.into()],
        config: &Config::default(),
        top: None,
        symfs: "/".into(),
        symbols: None,
        firmware: None,
        cachelines: false,
    };
    let run = replay.run().unwrap().runs.remove(0).run;
    let mut stacks = UserStacks::new();
    for samples in &run.stacks {
        let frames = samples
            .stack
            .iter()
            .map(|frame| &run.frames[*frame as usize]);
        let user = frames.filter(|frame| frame.kind == FrameKind::Native);
        let place = |frame: &pmuscope::model::Frame| {
            (
                frame.path.as_deref().unwrap_or("").to_owned(),
                frame.address,
            )
        };
        *stacks.entry(user.map(place).collect()).or_default() += samples.weights[SAMPLES];
    }
    stacks
}

/// perf gives file offsets, which in these programs are the addresses too.
fn perfs_stacks(recording: &Path) -> UserStacks {
    let path = recording.display().to_string();
    let script = run(&[
        "perf",
        "script",
        "-f",
        "-i",
        &path,
        "-F",
        "ip,dso",
        "--no-inline",
        "--max-stack",
        "256",
    ]);
    let mut stacks = UserStacks::new();
    for sample in script
        .split("\n\n")
        .filter(|sample| !sample.trim().is_empty())
    {
        let place = |line: &str| {
            let (address, file) = line.trim().split_once(" (")?;
            let file = file.trim_end_matches(')');
            let is_user = file.starts_with('/') || file == "[vdso]";
            is_user.then(|| (file.to_owned(), u64::from_str_radix(address, 16).unwrap()))
        };
        *stacks
            .entry(sample.lines().filter_map(place).collect())
            .or_default() += 1;
    }
    stacks
}

fn assert_whole_named_and_as_perf_has_them(start: fn(&Cgroup) -> Server) {
    let (rig, folder) = (Rig::new(), folder());
    let job = rig.top.child("job");
    let server = start(&job);
    // On a busy machine the first samples may not get their tables in time. They weigh less as the run goes on.
    let stacks = rig.stacks_once(&job, |stacks| {
        let is_whole_from_libc = |stack: &Stack| stack.is_whole() && stack.has("__libc_start_main");
        stacks.weight() >= 1500.0 && stacks.share(is_whole_from_libc) >= 0.97
    });
    let whole = stacks.share(Stack::is_whole);
    let named = stacks.share(|stack| !stack.has("[unknown]"));
    println!("{whole:.4} of the stacks are whole, and {named:.4} are named throughout");
    assert!(named >= 0.97, "{stacks:?}");
    drop(rig.agent);

    let recording = folder.path().join("perf.data");
    shell(&format!(
        "perf record -N -q -e cpu-clock -F 299 --call-graph dwarf,16384 -p {} -o {} sleep 2",
        server.process.pid(),
        recording.display()
    ));
    drop(server);
    let (ours, perfs) = (our_stacks(&recording), perfs_stacks(&recording));
    let in_both = |(stack, count): (_, &u64)| *count.min(ours.get(stack).unwrap_or(&0));
    let agreeing: u64 = perfs.iter().map(in_both).sum();
    let all: u64 = perfs.values().sum();
    println!("{agreeing} of {all} stacks are perf's, address for address");
    let differing = |one: &UserStacks, other: &UserStacks| {
        Vec::from_iter(
            one.keys()
                .filter(|stack| !other.contains_key(*stack))
                .take(3)
                .cloned(),
        )
    };
    assert!(
        all >= 50 && agreeing as f64 >= 0.97 * all as f64,
        "only perf has {:x?}\nonly we have {:x?}",
        differing(&perfs, &ours),
        differing(&ours, &perfs)
    );
}

#[test]
fn the_stacks_of_redis_are_whole_named_and_as_perf_has_them() {
    need!("root", "unshare", "perf", "redis-server", "redis-benchmark");
    assert_whole_named_and_as_perf_has_them(Server::redis);
}

#[test]
fn the_stacks_of_nginx_are_whole_named_and_as_perf_has_them() {
    need!("root", "unshare", "perf", "nginx", "wrk");
    assert_whole_named_and_as_perf_has_them(Server::nginx);
}

#[test]
fn the_stacks_of_php_are_whole_named_and_as_perf_has_them() {
    need!("root", "unshare", "perf", "php");
    assert_whole_named_and_as_perf_has_them(Server::php);
}
