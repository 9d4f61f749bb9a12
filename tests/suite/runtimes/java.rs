use super::*;

#[test]
fn a_service_splits_its_time_75_to_25() {
    need!("root", "unshare", "javac", "pprof");
    splits_its_time_75_to_25(&Service::java());
}

#[test]
fn it_does_when_interpreted_and_when_compiled_by_the_first_tier_too() {
    need!("root", "unshare", "javac");
    let rig = rig();
    for (name, option) in [
        ("interpreted", "-Xint"),
        ("first", "-XX:TieredStopAtLevel=1"),
    ] {
        let service = Service::java().with(option);
        let stacks = warm_stacks(&rig, name, &service.words(&["split"]), service.heavy, 700.0);
        assert_split(&service, &stacks);
    }
}

#[test]
fn samples_in_prologues_epilogues_and_stubs_have_their_true_caller() {
    need!("root", "unshare", "javac");
    let dispatch = "shop.Service.dispatch";
    let stacks = warm_stacks(
        &rig(),
        "calls",
        &Service::java().words(&["calls"]),
        dispatch,
        600.0,
    );
    for callee in [
        "shop.Service$Circle.area",
        "shop.Service$Line.area",
        "[stub] vtable chunks",
    ] {
        let is_true = |stack: &stacks::Stack| {
            stack.calls("shop.Service.main", dispatch) && stack.calls(dispatch, callee)
        };
        assert!(
            stacks.with(callee).share(is_true) > 0.97,
            "{callee}: {stacks:?}"
        );
    }
}

#[test]
fn an_unloaded_class_lends_its_name_to_no_other() {
    need!("root", "unshare", "javac");
    lends_no_freed_name(&Service::java(), "shop.Service.even", "shop.Service.odd");
}

#[test]
fn a_wait_is_under_its_method() {
    need!("root", "unshare", "javac");
    waits_in(&Service::java(), "shop.Service.nap");
}

#[test]
fn corrupt_memory_costs_only_its_own_samples() {
    need!("root", "unshare", "javac");
    survives_corrupt_memory(&Service::java());
}
