use super::*;

/// One call of each name, with its milliseconds.
fn calls(calls: &[(&str, u64)]) -> Run {
    let mut run = Run::of(Method {
        kind: "syscall",
        top_label: Some(TopLabel {
            key: "syscall",
            values: 2,
        }),
        busiest: Some(24),
        ..Method::default()
    });
    let owner = Some(run.owner("/a"));
    for (name, milliseconds) in calls {
        let mut histogram = Histogram::new(Scale::Nanoseconds);
        histogram.record(milliseconds * 1_000_000, 1);
        run.0.measures.push(Measure {
            owner,
            victim: None,
            family: Family::SyscallLatency,
            labels: Labels::new(&[("syscall", name)]),
            value: Value::Histogram(histogram.into()),
        });
    }
    run
}

#[test]
fn a_call_that_turns_slow_gets_its_own_series_and_no_count_falls() {
    let mut session = Session::new("kind: syscall, top: 2");
    for _ in 0..5 {
        session.add(calls(&[("read", 5), ("write", 4), ("poll", 1)]));
    }
    let counts = |session: &Session| session.by("syscall", Family::SyscallLatency, "/a");
    assert_values(
        &counts(&session),
        &[("read", 5.0), ("write", 5.0), ("[other]", 5.0)],
    );
    session.add(calls(&[("read", 5), ("write", 4), ("poll", 900)]));
    assert_values(
        &counts(&session),
        &[
            ("read", 6.0),
            ("write", 6.0),
            ("poll", 1.0),
            ("[other]", 5.0),
        ],
    );
}

/// Each holder kept a victim waiting for some seconds.
fn waits(waits: &[(&str, &str, f64)]) -> Run {
    let mut run = Run::of(Method {
        kind: "runqueue",
        zeroed: &[Family::RunqueueCaused],
        ..Method::default()
    });
    for (holder, victim, seconds) in waits {
        let measure = Measure {
            owner: Some(run.owner(holder)),
            victim: Some(run.owner(victim)),
            family: Family::RunqueueCaused,
            labels: Labels::default(),
            value: Value::Number(*seconds),
        };
        run.0.measures.push(measure);
    }
    run
}

#[test]
fn a_cgroup_is_not_blamed_for_the_waits_between_its_own_children() {
    let mut session = Session::new("kind: runqueue");
    session.add(waits(&[
        ("/a/x", "/a/y", 4.0),
        ("/a/y", "/a/x", 4.0),
        ("/a/x", "/ab", 1.0),
        ("/ab", "/a/y", 0.5),
    ]));
    let caused = |cgroup| session.by("session", Family::RunqueueCaused, cgroup)["s"];
    assert_eq!([caused("/a"), caused("/ab"), caused("/")], [1.0, 0.5, 1.5]);
}
