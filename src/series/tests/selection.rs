use super::*;

fn two_cgroups() -> Run {
    Run::cpu()
        .sampled("/a", "public", 600)
        .sampled("/b", "private", 400)
}

fn profile(session: &Session) -> Profile {
    session.series.report().latest.unwrap().profile()
}

#[test]
fn a_cgroup_that_a_reload_excludes_lingers_and_retires() {
    let mut session = Session::new("");
    session.add(two_cgroups());
    session.reload(parse("exclude: /b, linger: 20s", "", ""));
    assert!(profile(&session).excludes("/b"));
    session.add(two_cgroups());
    assert_eq!(session.seconds("/b")["private"], 0.4);
    session.wait(18);
    assert_eq!(session.cgroups(), ["/", "/a", "/b"]);
    session.wait(1);
    assert_eq!(session.cgroups(), ["/", "/a"]);
}

#[test]
fn a_reload_that_ends_an_exclusion_shows_nothing_of_the_run_that_was_under_it() {
    let mut session = Session::of(parse("exclude: /b", "", ""));
    session.add(two_cgroups());
    session.reload(parse("", "", ""));
    assert!(profile(&session).excludes("/b"));
    session.add(two_cgroups());
    assert_eq!(profile(&session).rows_of("/b").count(), 1);
}

#[test]
fn a_session_that_is_narrowed_by_cgroups_has_no_node_series() {
    let mut session = Session::new("cgroups: /a");
    session.add(two_cgroups());
    assert_eq!(session.cgroups(), ["/a"]);
    assert_eq!(profile(&session).rows.len(), 1);
}

#[test]
fn a_profile_names_no_excluded_cgroup_and_still_adds_up_to_the_node() {
    let mut session = Session::of(parse("exclude: /b", "", ""));
    session.add(two_cgroups());
    let profile = profile(&session);
    assert!(profile.excludes("/b"));
    assert!(!profile.excludes("/a"));
    assert_eq!(
        profile.rows_of("/").map(|row| row.samples).sum::<u64>(),
        1000
    );
}

#[test]
fn the_gauges_and_the_profile_go_after_three_periods_without_a_run() {
    let mut session = Session::new("every: 10s");
    session.add(two_cgroups());
    session.wait(29);
    assert_eq!(
        session.by("function", Family::HotShare, "/a")["public"],
        1.0
    );
    session.wait(1);
    assert!(session.by("function", Family::HotShare, "/a").is_empty());
    assert!(session.series.report().latest.is_none());
    assert_eq!(session.seconds("/a")["public"], 0.6);
}
