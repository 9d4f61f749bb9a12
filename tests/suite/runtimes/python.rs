use super::*;
use crate::support::stacks::Stack;

#[test]
fn a_service_splits_its_time_75_to_25() {
    need!("root", "unshare", "python3", "pprof");
    splits_its_time_75_to_25(&Service::python());
}

#[test]
fn each_thread_has_its_own_generators_coroutines_and_depth() {
    need!("root", "unshare", "python3");
    let service = Service::python();
    let words = [&CONTAINED[..], &service.words(&["threads"])].concat();
    let stacks = warm_stacks(&rig(), "threads", &words, "produce", 600.0);
    let roots = ["in_generator", "in_coroutine", "größe"];
    for (root, function) in roots.into_iter().zip(["produce", "fetch", "descend"]) {
        let of_thread = stacks.with(function);
        assert!(
            of_thread.share(|stack| stack.has(root)) > 0.6,
            "{root}: {of_thread:?}"
        );
        let is_mixed = |stack: &Stack| roots.iter().any(|other| *other != root && stack.has(other));
        assert_eq!(of_thread.share(is_mixed), 0.0, "{of_thread:?}");
    }
    let depth = |stack: &Stack| {
        stack
            .frames
            .iter()
            .filter(|frame| *frame == "descend")
            .count()
    };
    assert!(
        stacks
            .with(service.heavy)
            .share(|stack| depth(stack) == 101)
            > 0.6,
        "{stacks:?}"
    );
}

/// The numbers of the functions `PREFIX_N` on a stack.
fn numbers(stack: &Stack, prefix: &str) -> Vec<u8> {
    let number = |frame: &String| frame.split_once(prefix)?.1.bytes().next();
    stack.frames.iter().filter_map(number).collect()
}

#[test]
fn native_markers_are_under_the_functions_that_call_them_and_the_shares_are_py_spys() {
    need!("root", "unshare", "python3", "py-spy");
    let library = build(
        "markers.so",
        "runtimes/markers.c",
        r#"cc -O2 -shared -fPIC -o "$out" "$in""#,
    );
    let (rig, service) = (rig(), Service::python());
    for microseconds in ["10", "1000", "33333"] {
        let start = rig.top.child(microseconds);
        let process = start.start(&service.words(&["markers", &library, microseconds]));
        let (_warm, stacks) = once_warm(&rig, &start, "marker_3", 800.0);
        let is_impossible = |stack: &Stack| {
            let all = ["outer_", "python_", "marker_"]
                .map(|prefix| numbers(stack, prefix))
                .concat();
            all.iter().any(|number| *number != all[0])
        };
        assert!(
            stacks.share(is_impossible) < 0.005,
            "{microseconds} µs: {stacks:?}"
        );

        let folder = folder();
        let path = folder.path().join("folded").display().to_string();
        shell(&format!(
            "py-spy record -p {} -f raw -r 211 -d 4 -o {path}",
            process.pid()
        ));
        let judged = Stacks::parse(&std::fs::read_to_string(path).unwrap());
        for number in *b"123" {
            let [ours, theirs] = [&stacks, &judged]
                .map(|all| all.share(|stack| numbers(stack, "python_") == [number]));
            assert!(
                (ours - theirs).abs() < 0.1,
                "{microseconds} µs: {ours} against {theirs}: {stacks:?}"
            );
        }
    }
}

#[test]
fn freed_code_lends_its_name_to_no_other_in_children_that_come_and_go() {
    need!("root", "unshare", "python3");
    lends_no_freed_name(&Service::python(), "even", "odd");
}

#[test]
fn a_wait_is_under_its_function() {
    need!("root", "unshare", "python3");
    waits_in(&Service::python(), "wait");
}

#[test]
fn corrupt_memory_costs_only_its_own_samples() {
    need!("root", "unshare", "python3");
    survives_corrupt_memory(&Service::python());
}
