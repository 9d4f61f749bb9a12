//! Stacks that are unwound from copies, on the real kernel.

mod recordings;
mod servers;

use rustix::process::Signal;

use crate::support::stacks::*;
use crate::support::*;

fn paths(name: &str, options: &str) -> String {
    let command = format!(r#"cc {WITHOUT_FRAME_POINTERS} {options} -o "$out" "$in""#);
    build(name, "paths.c", &command)
}

/// An agent whose profile has all that a cgroup's children have done in the last minute.
pub struct Rig {
    pub agent: Agent,
    pub top: Cgroup,
}

impl Rig {
    pub fn of(options: &str) -> Self {
        Self::with_runs_of("1s", options)
    }

    pub fn with_runs_of(time: &str, options: &str) -> Self {
        let top = Cgroup::new();
        let schedule = format!("duration: {time}, every: {time}, window: 1m, cpu_budget: 100%");
        let session = format!(
            "{{name: s, cgroups: ['{}/*'], {schedule}, {options}}}",
            top.path
        );
        let agent = Agent::traced(&crate::config(&top, "", &session));
        Self { agent, top }
    }

    fn new() -> Self {
        Self::of("event: cpu-clock, frequency: 499, stacks: true")
    }

    #[track_caller]
    pub fn stacks_once(&self, cgroup: &Cgroup, are_enough: impl Fn(&Stacks) -> bool) -> Stacks {
        let path = format!("/profiles/s?format=folded&cgroup={}", cgroup.path);
        eventually("enough samples", || {
            pause(300);
            let answer = self.agent.get(&path, &[]);
            let folded = text(&answer.body);
            let stacks = (answer.status == 200).then(|| Stacks::parse(&folded));
            stacks.filter(&are_enough).ok_or(folded)
        })
    }

    /// Runs a command in a cgroup of its own until its stacks are enough.
    #[track_caller]
    fn sample(&self, name: &str, words: &[&str], are_enough: impl Fn(&Stacks) -> bool) -> Stacks {
        let start = self.top.child(&format!("{name}-start"));
        let process = start.start(words);
        // On a busy machine its first samples may not get their tables in time.
        self.stacks_once(&start, |stacks| stacks.weight() > 0.0);
        let cgroup = self.top.child(name);
        cgroup.adopt(&process);
        self.stacks_once(&cgroup, are_enough)
    }
}

fn with_samples_in(function: &str) -> impl Fn(&Stacks) -> bool {
    move |stacks| stacks.with(function).weight() >= 100.0
}

#[test]
fn a_program_without_frame_pointers_shows_its_true_paths_however_it_is_linked() {
    need!("root", "unshare");
    let (_alone, rig) = (alone(), Rig::new());
    for (name, options) in [
        ("dynamic", ""),
        ("static", "-static"),
        ("static-pie", "-static-pie"),
        ("debug-frame", "-g -fno-asynchronous-unwind-tables"),
    ] {
        let words = [&paths(name, options), "all", "600"];
        let stacks = rig.sample(name, &words, Stacks::has_all_paths);
        stacks.assert_all_paths();
        if name == "dynamic" {
            let in_stub = stacks.with("abs@plt");
            assert!(
                in_stub.share(|stack| stack.has("by_plt")) > 0.9,
                "{stacks:?}"
            );
        }
    }
    let metrics = rig.agent.scrape();
    assert!(metrics.get("session_complete_stack_ratio", &[]) >= 0.97);
}

#[test]
fn a_stack_deeper_than_the_copy_is_marked_and_a_larger_copy_holds_it() {
    need!("root", "unshare");
    let words = [&paths("dynamic", ""), "deep", "600"];
    let rig = Rig::new();
    let cut = rig.sample("cut", &words, with_samples_in("in_depth"));
    for stack in &cut.with("in_depth").0 {
        let own = stack.own_frames();
        assert!(!stack.is_whole() && !stack.has("main"), "{stack:?}");
        assert_eq!(stack.frames[1..=own.len()], own);
    }
    assert!(cut.share(|stack| stack.own_frames().len() >= 15) > 0.9);
    assert!(rig.agent.scrape().get("session_complete_stack_ratio", &[]) < 0.1);

    let rig = Rig::of("event: cpu-clock, frequency: 199, stacks: true, stack_size: 64KiB");
    let whole = rig.sample("whole", &words, with_samples_in("in_depth"));
    whole.assert_path(&[&["main"][..], &["by_depth"; 40], &["in_depth"]].concat());
}

#[test]
fn past_the_copy_the_frame_pointers_go_on_for_as_long_as_the_code_keeps_them() {
    need!("root", "unshare");
    let program = paths("with-pointers", "-fno-omit-frame-pointer");
    let stacks = Rig::new().sample(
        "job",
        &[&program, "deep", "600"],
        with_samples_in("in_depth"),
    );
    let path = [&["main"][..], &["by_depth"; 40], &["in_depth"]].concat();
    let share = stacks
        .with("in_depth")
        .share(|stack| stack.own_frames() == path);
    assert!(share > 0.9, "{stacks:?}");
}

#[test]
fn a_secret_on_a_stack_is_in_no_output_or_log_and_the_agent_dumps_no_core() {
    need!("root", "unshare");
    let rig = Rig::new();
    let words = [&paths("dynamic", ""), "secret", "600"];
    let stacks = rig.sample("job", &words, with_samples_in("in_secret"));
    stacks.assert_path(&["main", "by_secret", "in_secret"]);

    let mut outputs = vec![rig.agent.log().into_bytes()];
    let query = format!("cgroup={}/job", rig.top.path);
    for path in [
        "/metrics",
        "/status.json",
        &format!("/profiles/s?format=folded&{query}"),
        &format!("/profiles/s?format=json&{query}"),
    ] {
        outputs.push(rig.agent.text(path).into_bytes());
    }
    let pprof = rig.agent.get(&format!("/profiles/s?{query}"), &[]).body;
    let mut unpacked = Vec::new();
    std::io::copy(&mut flate2::read::GzDecoder::new(&*pprof), &mut unpacked).unwrap();
    outputs.push(unpacked);

    let word = u64::from_le_bytes(*b"hunter2!");
    let mut spellings = vec![b"hunter2".to_vec()];
    // A return address is looked up one byte earlier.
    for number in [word, word - 1] {
        let mut varint = Vec::new();
        prost::encoding::encode_varint(number, &mut varint);
        spellings.extend([
            varint,
            format!("{number}").into(),
            format!("{number:x}").into(),
        ]);
    }
    for (output, spelling) in outputs
        .iter()
        .flat_map(|one| spellings.iter().map(move |each| (one, each)))
    {
        assert!(!output.windows(spelling.len()).any(|part| part == spelling));
    }
    assert!(figure(&rig.agent.process.proc("limits"), "Max core file size") <= 1.0);
}

#[test]
fn a_looping_or_wild_rule_costs_only_its_own_stacks_and_is_counted() {
    need!("root", "unshare");
    let rig = Rig::new();
    let faults = [
        "by_endless_expression",
        "by_standing_still",
        "by_wild_offset",
    ];
    let stacks = rig.sample("job", &[&paths("dynamic", ""), "bad", "600"], |stacks| {
        let mut functions = faults.iter().chain(&["in_recursion"]);
        functions.all(|name| stacks.with(name).weight() >= 50.0)
    });
    stacks.assert_path(&recursion_path());
    for stack in &stacks.with("in_bad_table").0 {
        assert!(
            !stack.is_whole() && stack.own_frames().len() <= 2,
            "{stack:?}"
        );
    }
    assert!(rig.agent.scrape().dropped("bad_unwind_table") >= 100.0);
}

#[test]
fn a_program_that_is_overwritten_in_place_is_not_unwound_by_its_old_table() {
    need!("root", "unshare");
    let (rig, folder) = (Rig::new(), folder());
    let program = folder.path().join("program").display().to_string();
    for (name, options) in [
        ("dynamic", ""),
        ("with-pointers", "-fno-omit-frame-pointer"),
    ] {
        run(&["cp", &paths(name, options), &program]);
        let stacks = rig.sample(name, &[&program, "bad", "600"], |stacks| {
            stacks.with("in_recursion").with("main").weight() >= 50.0
        });
        for stack in &stacks.with("in_recursion").0 {
            assert!(recursion_path().ends_with(&stack.own_frames()), "{stack:?}");
        }
    }
}

#[test]
fn go_is_unwound_through_leaves_without_frames_and_through_cgo() {
    need!("root", "unshare", "go");
    let command = r#"CGO_ENABLED=1 CC=cc CGO_CFLAGS=-O2 GOCACHE="${out%/*/*}/go-cache" go build -o "$out" "$in""#;
    let stacks = Rig::new().sample("job", &[&build("cgo", "cgo.go", command)], |stacks| {
        with_samples_in("main.leaf")(stacks) && with_samples_in("in_c")(stacks)
    });
    let start = "runtime.goexit.abi0;runtime.main;main.main;main.middle;";
    for (leaf, end) in [
        ("main.leaf", "main.middle;main.leaf"),
        ("in_c", "by_c;in_c"),
    ] {
        let share = stacks.with(leaf).share(|stack| {
            let folded = stack.frames.join(";");
            folded.starts_with(start) && folded.contains(end)
        });
        assert!(share >= 0.97, "{stacks:?}");
    }
}

#[test]
fn a_wait_counts_for_the_caller_of_the_c_library_under_its_whole_stack() {
    need!("root", "unshare");
    let rig = Rig::of("kind: offcpu");
    let job = rig.top.child("job");
    let _process = job.start(&[&paths("dynamic", ""), "wait", "600"]);
    let stacks = rig.stacks_once(&job, |stacks| stacks.with("by_waiting").weight() > 3e9);
    stacks.assert_path(&["main", "by_waiting"]);
    let labels = [job.label(), ("function", "by_waiting")];
    assert!(rig.agent.scrape().get("hot_function_share_ratio", &labels) > 0.8);
}

#[test]
fn a_flood_of_samples_sheds_stack_copies_and_no_record_of_a_mapping() {
    need!("root", "unshare");
    let rig = Rig::of("event: cpu-clock, frequency: 999, stacks: true");
    let (flood, job) = (rig.top.child("flood"), rig.top.child("job"));
    let _spinners = [(); 2].map(|()| flood.start(&[&work(), "spin", "600"]));
    let _program = job.start(&["sleep", "0"]);
    rig.stacks_once(&flood, with_samples_in("alpha"));

    // The rings fill while the agent is stopped, and then a program starts.
    rig.agent.process.signal(Signal::STOP);
    pause(1000);
    let _program = job.start(&[&paths("dynamic", ""), "secret", "600"]);
    pause(300);
    rig.agent.process.signal(Signal::CONT);

    // A lost mapping would leave it unnamed, since a loss in these rings has procfs read no more.
    let stacks = rig.stacks_once(&job, |stacks| {
        stacks.with("in_secret").with("main").weight() >= 100.0
    });
    assert!(
        stacks.share(|stack| stack.has("in_secret")) > 0.8,
        "{stacks:?}"
    );
    let metrics = rig.agent.scrape();
    assert!(metrics.dropped("lost_records") > 0.0 && metrics.dropped("short_stack_copies") > 0.0);
}

#[test]
fn frame_pointers_copy_no_stack_and_give_no_ratio() {
    need!("root", "unshare");
    let rig = Rig::of("event: cpu-clock, frequency: 499, stacks: true, unwind: frame-pointers");
    let stacks = rig.sample("job", &[&work(), "spin", "600"], with_samples_in("alpha"));
    assert!(stacks.with("alpha").share(|stack| stack.has("main")) > 0.9);
    assert!(!rig.agent.scrape().has("session_complete_stack_ratio", &[]));
}

#[test]
fn the_default_config_gives_whole_stacks_with_no_gap_between_runs() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let job = top.child("job");
    let _process = job.start(&[&paths("dynamic", ""), "secret", "600"]);
    let agent = Agent::traced(&format!("cgroups: {{include: '{}/*'}}", top.path));
    let metrics = agent.scrape_until("two runs", |metrics| metrics.runs("cpu") >= 2.0);

    let folded = agent.text(&format!("/profiles/cpu?format=folded&cgroup={}", job.path));
    let stacks = Stacks::parse(&folded);
    stacks.assert_path(&["main", "by_secret", "in_secret"]);
    let seconds = |function| {
        metrics.sum(
            "function_cpu_seconds_total",
            &[job.label(), ("function", function)],
        )
    };
    assert!(seconds("[unsampled]") < 0.01 * seconds("in_secret"));
    // The profile has both runs, at 19 samples a second.
    assert_near(
        "the samples",
        stacks.weight(),
        19.0 * seconds("in_secret"),
        0.3,
    );
}

#[test]
fn a_session_with_cgroups_spends_nothing_on_the_programs_of_others() {
    need!("root", "unshare");
    let (rig, outside) = (Rig::new(), Cgroup::new());
    let words = [&paths("dynamic", ""), "deep", "600"];
    let _other = outside.start(&words);
    let metrics = rig.agent.after_run("s");
    assert_eq!(metrics.sum("session_samples_total", &[]), 0.0);
    assert_eq!(metrics.sum("symbol_memory_bytes", &[]), 0.0);

    let job = rig.top.child("job");
    let below = job.child("below");
    let _own = below.start(&words);
    let metrics = rig.agent.after_run("s");
    assert!(metrics.get("session_samples_total", &[]) > 0.0);
    assert!(metrics.get("symbol_memory_bytes", &[]) > 0.0);
}
