use super::*;

#[test]
fn a_service_splits_its_time_75_to_25() {
    need!("root", "unshare", "node", "pprof");
    splits_its_time_75_to_25(&Service::node());
}

#[test]
fn it_does_in_each_lower_tier_too() {
    need!("root", "unshare", "node");
    let rig = rig();
    for (name, option) in [
        ("interpreted", "--max-opt=0"),
        ("baseline", "--max-opt=1"),
        ("maglev", "--max-opt=2"),
    ] {
        let service = Service::node().with(option);
        let stacks = warm_stacks(&rig, name, &service.words(&["split"]), service.heavy, 700.0);
        assert_split(&service, &stacks);
    }
}

#[test]
fn the_first_instruction_of_an_inlined_loop_is_the_loops_own() {
    need!("root", "unshare", "node");
    // The loop then follows its caller's last instruction at once, as it does in large functions.
    let service = Service::node().with("--no-turbo-loop-peeling");
    let words = service.words(&["split"]);
    let stacks = warm_stacks(&rig(), "inlined", &words, service.heavy, 700.0);
    assert_split(&service, &stacks);
    let in_caller = stacks.share(|stack| stack.frames.last().unwrap() == service.caller);
    assert!(in_caller < 0.02, "{stacks:?}");
}

#[test]
fn samples_in_prologues_and_epilogues_have_their_true_caller() {
    need!("root", "unshare", "node");
    let service = Service::node().with("--no-turbo-inlining");
    let words = service.words(&["calls"]);
    let stacks = warm_stacks(&rig(), "calls", &words, "dispatch", 800.0);
    for callee in ["square", "line"] {
        let is_true = |stack: &stacks::Stack| {
            stack.is_whole() && stack.calls("again", "dispatch") && stack.calls("dispatch", callee)
        };
        let share = stacks.with(callee).share(is_true);
        assert!(share > 0.97, "{callee}: {stacks:?}");
    }
}

#[test]
fn a_built_in_stands_between_its_caller_and_its_callback() {
    need!("root", "unshare", "node");
    let stacks = warm_stacks(
        &rig(),
        "sort",
        &Service::node().words(&["sort"]),
        "compare",
        400.0,
    );
    let is_true = |stack: &stacks::Stack| {
        stack.is_whole() && stack.calls("order", "Builtins_ArrayPrototypeSort")
    };
    assert!(stacks.with("compare").share(is_true) > 0.95, "{stacks:?}");
}

#[test]
fn deoptimized_and_collected_code_lends_its_name_to_no_other() {
    need!("root", "unshare", "node");
    lends_no_freed_name(&Service::node().with("--expose-gc"), "even", "odd");
}

#[test]
fn a_wait_is_under_its_function() {
    need!("root", "unshare", "node");
    waits_in(&Service::node(), "nap");
}

#[test]
fn corrupt_memory_costs_only_its_own_samples() {
    need!("root", "unshare", "node");
    survives_corrupt_memory(&Service::node());
}
