use super::*;

const ONE_SECOND_IN_EIGHT: &str = "duration: 1s, every: 8s";

#[test]
fn steady_work_between_runs_goes_to_the_functions_that_the_runs_saw() {
    let mut session = Session::new(ONE_SECOND_IN_EIGHT);
    session.add(
        Run::cpu()
            .sampled("/a", "parse", 300)
            .sampled("/a", "send", 100)
            .after_gap(7, "/a", 2800),
    );
    assert_values(
        &session.seconds("/a"),
        &[
            ("parse", 2.4),
            ("send", 0.8),
            ("[other]", 0.0),
            ("[unsampled]", 0.0),
        ],
    );
}

#[test]
fn a_burst_between_runs_is_unsampled() {
    let mut session = Session::new(ONE_SECOND_IN_EIGHT);
    session.add(
        Run::cpu()
            .sampled("/a", "steady", 50)
            .after_gap(7, "/a", 3350),
    );
    assert_values(
        &session.seconds("/a"),
        &[("steady", 0.4), ("[other]", 0.0), ("[unsampled]", 3.0)],
    );
}

#[test]
fn a_cgroup_that_no_run_saw_is_all_unsampled() {
    let mut session = Session::new(ONE_SECOND_IN_EIGHT);
    session.add(Run::cpu().after_gap(7, "/a", 2000));
    assert_values(
        &session.seconds("/a"),
        &[("[other]", 0.0), ("[unsampled]", 2.0)],
    );
}

#[test]
fn a_run_does_not_vouch_for_an_outage_before_it() {
    let mut session = Session::new(ONE_SECOND_IN_EIGHT);
    session.add(
        Run::cpu()
            .sampled("/a", "spin", 1000)
            .after_gap(600, "/a", 600_000),
    );
    assert_values(
        &session.seconds("/a"),
        &[("spin", 17.0), ("[other]", 0.0), ("[unsampled]", 584.0)],
    );
}

#[test]
fn the_time_of_lost_samples_is_neither_active_nor_any_functions() {
    let mut session = Session::new("duration: 6s, every: 6s");
    let mut run = Run::cpu().sampled("/a", "early", 1500);
    run.growth("/a").during = Duration::from_secs(6);
    run.0.time.duration = Duration::from_secs(6);
    run.0.time.lost = Duration::from_millis(4500);
    session.add(run);
    assert_values(
        &session.seconds("/a"),
        &[("early", 1.5), ("[other]", 0.0), ("[unsampled]", 4.5)],
    );
    assert_values(
        &session.by("session", Family::SessionActiveSeconds, ""),
        &[("s", 1.5)],
    );
}

#[test]
fn functions_that_take_turns_in_a_top_of_one_keep_their_totals_for_five_minutes() {
    let names = ["a", "b", "c", "d", "e"];
    let mut session = Session::new("top: 1, duration: 1s, every: 1s");
    for name in names.repeat(3) {
        session.add(Run::cpu().sampled("/a", name, 1000));
    }
    let mut expected = names.map(|name| (name, 3.0)).to_vec();
    expected.extend([("[other]", 0.0), ("[unsampled]", 0.0)]);
    assert_values(&session.seconds("/a"), &expected);
    session.wait(300);
    session.add(Run::cpu().sampled("/a", "a", 1000));
    assert_values(
        &session.seconds("/a"),
        &[("a", 4.0), ("[other]", 0.0), ("[unsampled]", 0.0)],
    );
}

#[test]
fn a_function_that_returns_just_after_its_counter_has_ended_goes_on_from_its_total() {
    let mut session = Session::new("top: 1, duration: 1s, every: 1s");
    session.add(Run::cpu().sampled("/a", "rare", 900));
    for (absence, total) in [(0, 1.0), (301, 0.1)] {
        for wait in [301, absence] {
            session.wait(wait);
            session.add(Run::cpu().sampled("/a", "usual", 1000));
            assert!(!session.seconds("/a").contains_key("rare"));
        }
        session.add(Run::cpu().sampled("/a", "rare", 100));
        assert_eq!(session.seconds("/a")["rare"], total);
    }
}

#[test]
fn a_reload_keeps_the_totals() {
    let mut session = Session::new("top: 5");
    session.add(Run::cpu().sampled("/a", "spin", 1000));
    session.reload(parse(
        "exclude: /nothing",
        "top: 6",
        "limits: {cgroups: 99}",
    ));
    session.add(Run::cpu().sampled("/a", "spin", 500));
    assert_eq!(session.seconds("/a")["spin"], 1.5);
}
