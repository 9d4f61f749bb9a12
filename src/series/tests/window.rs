//! Gauges and profiles over several runs.

use super::*;

fn samples(session: &Session, cgroup: &str) -> Vec<(String, f64)> {
    let mut by_function = session.by("function", Family::HotSamples, cgroup);
    by_function.remove(Function::OTHER);
    let mut samples = Vec::from_iter(by_function);
    samples.sort_by(|a, b| a.0.cmp(&b.0));
    samples
}

#[test]
fn gauges_and_the_profile_add_up_the_runs_of_the_window_and_seconds_follow_each_run() {
    let mut session = Session::new("duration: 1s, every: 1s, window: 3s");
    session.add(Run::cpu().sampled("/a", "early", 100));
    for _ in 0..2 {
        session.add(Run::cpu().sampled("/a", "late", 300));
    }
    assert_eq!(
        samples(&session, "/a"),
        [("early".into(), 100.0), ("late".into(), 600.0)]
    );
    let profile = session.series.report().latest.unwrap().profile();
    assert_eq!(profile.duration, Duration::from_secs(3));
    assert_eq!(profile.rows.iter().map(|row| row.samples).sum::<u64>(), 700);
    assert_eq!(session.seconds("/a")["early"], 0.1);

    // A cgroup that the last run did not see keeps what the window has of it.
    session.add(Run::cpu().sampled("/b", "other", 50));
    assert_eq!(samples(&session, "/a"), [("late".into(), 600.0)]);
}

#[test]
fn a_cgroup_that_a_run_in_the_middle_did_not_see_has_the_functions_of_the_others() {
    let mut session = Session::new("duration: 1s, every: 1s, window: 5s");
    session.add(Run::cpu().sampled("/a", "early", 100));
    session.add(Run::cpu().sampled("/b", "other", 50));
    let last = Run::cpu().sampled("/a", "late", 300);
    session.add(last.sampled("/a", "early", 20));
    assert_eq!(
        samples(&session, "/a"),
        [("early".into(), 120.0), ("late".into(), 300.0)]
    );
}

#[test]
fn without_a_window_and_after_a_change_of_event_only_the_last_run_shows() {
    for (settings, event) in [("", ""), ("window: 3s", "faults")] {
        let mut session = Session::new(&format!("duration: 1s, every: 1s, {settings}"));
        session.add(Run::cpu().sampled("/a", "early", 100));
        let mut run = Run::cpu().sampled("/a", "late", 300);
        run.0.method.event += event;
        session.add(run);
        assert_eq!(samples(&session, "/a"), [("late".into(), 300.0)]);
    }
}

#[test]
fn runs_that_do_not_fit_leave_the_window_early_and_are_counted() {
    let mut session = Session::new("duration: 1s, every: 1s, window: 1m");
    for _ in 0..4 {
        let mut run = Run::cpu().sampled("/a", "deep", 1);
        run.0.stacks[0].stack = vec![0; 1_250_000].into();
        session.add(run);
    }
    assert_eq!(samples(&session, "/a"), [("deep".into(), 2.0)]);
    assert_eq!(session.dropped("window_limit"), 2.0);
}
