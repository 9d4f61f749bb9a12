mod as_typed;

use super::*;

fn names(config: &Config) -> Vec<&str> {
    config
        .groups()
        .map(Group::name)
        .chain(config.sessions().map(Session::name))
        .collect()
}

#[test]
fn the_example_is_valid() {
    let config = Config::parse(include_str!("../../config.example.yaml")).unwrap();
    assert!(config.groups().count() > 1 && config.sessions().count() > 0);
}

#[test]
fn an_empty_file_is_the_default() {
    let default = Config::load(None).unwrap();
    assert_eq!(names(&default)[..3], ["ipc", "sched", "cpu"]);
    for text in [
        "",
        "\u{feff}",
        "# nothing\r\n",
        "---\n",
        "{}",
        "counters:\nsessions:\notlp:\ncgroups:\nlimits:\n",
    ] {
        assert_eq!(Config::parse(text).as_ref(), Ok(&default), "{text:?}");
    }
    assert!(names(&Config::parse("counters: []\nsessions: []").unwrap()).is_empty());
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "listen: ':9999'\ninterval: 1m\nsessions:\n  - {name: a, kind: cpu, top: 3, per: [cpu]}\n  - {name: b, kind: cpu, top: 3, per: [cpu]}\n";
    let typed = "\u{feff}listen: :9999 # all\r\ninterval: 1M\r\nsessions:\r\n  - &a {name: a, kind: CPU, top: 3, per: Cpu}\r\n  - <<: *a\r\n    name: b\r\n";
    assert_eq!(Config::parse(typed), Config::parse(clean));
    assert_eq!(
        Config::parse(clean).unwrap().listen,
        Listen {
            host: String::new(),
            port: 9999
        }
    );
}

#[test]
fn numbers_and_lists_narrow_a_group() {
    let config = Config::parse(
        "counters:\n- {name: no, events: cs, cpus: [0, 2-3], processes: [12, nginx]}",
    )
    .unwrap();
    let group = config.groups().next().unwrap();
    assert_eq!(group.scope().cpus, "0,2,3".parse().ok());
    assert_eq!(
        group.scope().processes,
        [Process::Pid(12), "nginx".parse().unwrap()]
    );
    assert!(group.name() == "no" && group.per(Per::Process) && !group.per(Per::Cpu));
}

#[test]
fn a_default_gives_way_to_a_source_of_the_same_name() {
    let config = Config::parse("counters: [{name: cpu, events: [cs]}]").unwrap();
    assert_eq!(
        names(&config).iter().filter(|name| **name == "cpu").count(),
        1
    );
}

#[test]
fn an_error_has_the_key_its_line_and_what_is_allowed() {
    for (text, parts) in [
        ("\nintervall: 5s", ["intervall", "line 2", "`interval`,"]),
        (
            "interval: 5s\ninterval: 6s",
            ["interval", "line 2", "duplicate"],
        ),
        ("\n\ninterval: 0s", ["interval", "line 3", "above zero"]),
        ("\ninterval: 5", ["interval", "line 2", "unit"]),
        (
            "otlp:\n  interval: 0s",
            ["otlp.interval", "line 2", "above zero"],
        ),
        (
            "otlp:\n  endpoint: localhost:4318",
            ["otlp.endpoint", "line 2", "http://"],
        ),
        (
            "cgroups:\n  engine: fast",
            ["cgroups.engine", "line 2", "auto, shared, kernel"],
        ),
        (
            "cgroups:\n  include: system.slice",
            ["cgroups.include", "line 2", "start with /"],
        ),
        (
            "sessions:\n- name: a\n  every: 5s\n  duration: 6s",
            ["sessions[0].duration", "line 4", "at most `every`"],
        ),
        (
            "sessions:\n- name: a\n  evry: 5s",
            ["evry", "line 3", "every"],
        ),
        (
            "sessions:\n- name: a\n  frequency: 0",
            ["sessions[0].frequency", "line 3", "nonzero"],
        ),
        (
            "sessions:\n- name: a\n  frequency: 9.5",
            ["sessions[0].frequency", "line 3", "whole number"],
        ),
        ("\ninterval:\u{a0}5s", ["YAML", "line 2", "no-break space"]),
        (
            "sessions:\n- name: a\n  jitter: true",
            ["sessions[0].jitter", "line 3", "memory"],
        ),
        (
            "counters:\n- {name: a, events: [cs]}\nsessions:\n- kind: cpu\n  name: a",
            ["sessions[0].name", "line 5", "unique"],
        ),
        (
            "counters:\n- name: a\n  events:\n  - cs\n  - CS",
            ["counters[0].events", "line 5", "repeated"],
        ),
        (
            "counters:\n- name: a\n  events:\n  - cs\n  - cs:z",
            ["counters[0].events[1]", "line 5", "allowed are"],
        ),
        (
            "counters:\n- name: a\n  events: [cs, faults]\n  derived: {x: cs-faults}",
            ["derived", "line 4", "spaces"],
        ),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(
            parts.iter().all(|part| error.contains(part)),
            "{text:?} gave: {error}"
        );
    }
}

#[test]
fn exponential_aliases_and_deep_nesting_are_refused() {
    let mut bomb = "event_files: &a0 [x, x]\n".to_owned();
    for n in 1..40 {
        bomb += &format!("k{n}: &a{n} [*a{0}, *a{0}]\n", n - 1);
    }
    assert!(Config::parse(&bomb).is_err());
    assert!(Config::parse(&format!("counters: {}", "[".repeat(100_000))).is_err());
}

#[test]
fn when_matches_either_spelling_of_an_architecture() {
    let when: When = parse_yaml("{arch: ARM64, cpu_model: [neoverse-n*, Kunpeng]}").unwrap();
    assert!(when.holds("aarch64", "Neoverse-N1") && when.holds("aarch64", "Kunpeng 920"));
    assert!(!when.holds("x86_64", "Neoverse-N1") && !when.holds("aarch64", "Neoverse-V2"));
}

#[test]
fn a_garbled_example_is_read_or_refused_with_a_reason() {
    let example: Vec<char> = include_str!("../../config.example.yaml").chars().collect();
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let mut text = example.clone();
        for _ in 0..4 {
            text[rng.usize(..example.len())] = example[rng.usize(..example.len())];
        }
        assert!(
            Config::parse(&String::from_iter(text))
                .err()
                .is_none_or(|reason| reason.contains("line"))
        );
    }
}
