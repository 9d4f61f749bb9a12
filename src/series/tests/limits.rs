use super::*;

fn two_cgroups() -> Run {
    Run::cpu()
        .sampled("/busy", "spin", 900)
        .sampled("/calm", "poll", 300)
}

#[test]
fn a_cgroup_that_busiest_hides_keeps_its_seconds_in_other_and_the_session_says_so() {
    let mut session = Session::new("busiest: 1");
    session.add(two_cgroups());
    assert_eq!(session.seconds("/busy")["spin"], 0.9);
    assert_values(
        &session.seconds("/calm"),
        &[("[other]", 0.3), ("[unsampled]", 0.0)],
    );
    assert!(session.by("function", Family::HotShare, "/calm").is_empty());
    assert_eq!(session.dropped("busiest_limit"), 1.0);
    assert_eq!(session.state(), State::Degraded);
}

#[test]
fn hiding_a_nearly_idle_cgroup_is_counted_and_is_no_problem() {
    let mut session = Session::new("busiest: 1");
    session.add(
        Run::cpu()
            .sampled("/busy", "spin", 900)
            .sampled("/idle", "tick", 1),
    );
    assert_eq!(session.dropped("busiest_limit"), 1.0);
    assert_eq!(session.state(), State::Ok);
}

#[test]
fn at_any_series_limit_a_cgroups_visible_seconds_grow_by_its_time() {
    let mut states = Set::default();
    for limit in 25..63 {
        let mut session = Session::of(parse("", "", &format!("limits: {{series: {limit}}}")));
        session.add(two_cgroups());
        session.add(two_cgroups());
        assert!(session.series.lines() <= limit);
        for (cgroup, expected) in [("/busy", 1.8), ("/calm", 0.6)] {
            let total: f64 = session.seconds(cgroup).values().sum();
            assert!(
                (total - expected).abs() < 1e-9,
                "{cgroup} at {limit}: {total}"
            );
        }
        let is_hidden = !session.seconds("/calm").contains_key("poll");
        assert_eq!(is_hidden, session.dropped("series_limit") > 0.0, "{limit}");
        assert_eq!(is_hidden, session.state() == State::Degraded, "{limit}");
        states.insert(is_hidden);
    }
    assert_eq!(states.len(), 2);
}

#[test]
fn a_report_changes_nothing() {
    let mut session = Session::new("");
    session.add(two_cgroups());
    let report = || format!("{:?}", session.series.report());
    assert_eq!(report(), report());
}
