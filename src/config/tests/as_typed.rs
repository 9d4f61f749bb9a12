//! Files as people and templates write them.

use serde_json::Value;

use crate::config::{Config, variables};

const VARIABLES: [(&str, &str); 8] = [
    ("PADDED", "010"),
    ("SIGNED", "+19"),
    ("LINE", "19\n"),
    ("N", "node-7"),
    ("EP", "http://collector:4318"),
    ("NUMBER", "19"),
    ("LIST", "prod,staging"),
    ("EMPTY", ""),
];

fn read(text: &str, warnings: &mut Vec<String>) -> Result<Config, String> {
    let lookup = |wanted: &str| {
        let (_, value) = VARIABLES.iter().find(|(name, _)| *name == wanted)?;
        Some((*value).to_owned())
    };
    Config::parse_and_warn(&variables::substitute(text, &lookup, warnings)?, warnings)
}

/// Asserts that a text means the same as a tidy one, and needs no warning.
#[track_caller]
fn assert_means(typed: &str, tidy: &str) {
    let mut warnings = Vec::new();
    let expected = Config::parse(tidy).unwrap();
    assert_eq!(read(typed, &mut warnings), Ok(expected), "{typed}");
    assert!(warnings.is_empty(), "{typed}: {warnings:?}");
}

/// Asserts that a text is accepted with one warning, which has these words.
#[track_caller]
fn assert_warns(typed: &str, words: &str) -> Config {
    let mut warnings = Vec::new();
    let config = read(typed, &mut warnings).unwrap();
    let found = warnings.len() == 1 && warnings[0].contains(words);
    assert!(found, "{typed}: {warnings:?}");
    config
}

#[test]
fn commas_separate_the_items_of_every_list() {
    for (config, first, second) in [
        ("cgroups:\n  namespaces: LIST", "prod", "staging"),
        ("cgroups:\n  exclude_namespaces: LIST", "prod", "team-*"),
        ("cgroups:\n  include: LIST", "/{a,b}/*", "**/c"),
        ("cgroups:\n  exclude: LIST", "/a", "/b"),
        ("kubernetes:\n  pod_labels: LIST", "app", "a.io/Team"),
        ("debug_dirs: LIST", "/a", "b"),
        ("event_files: LIST", "a.json", "b.json"),
        ("counters: LIST", "ipc", "cache"),
        ("sessions: LIST", "cpu", "offcpu"),
        ("counters:\n- name: a\n  events: LIST", "cpu/a=1,b/", "cs"),
        ("counters:\n- preset: ipc\n  per: LIST", "cpu", "cgroup"),
        ("counters:\n- preset: ipc\n  processes: LIST", "12", "sshd"),
        ("sessions:\n- cgroups: LIST", "/a", "/b"),
        ("sessions:\n- watch: LIST", "map<a, b>::*", "f(int, int)"),
        ("sessions:\n- when:\n    arch: LIST", "amd64", "arm64"),
        ("sessions:\n- when:\n    cpu_model: LIST", "xeon 6", "epyc"),
        (
            "sessions:\n- kind: syscall\n  syscalls: LIST",
            "read",
            "write",
        ),
        (
            "sessions:\n- kind: memory\n  operations: LIST",
            "load",
            "store",
        ),
        (
            "sessions:\n- kind: branch\n  branch_filter: LIST",
            "call",
            "u",
        ),
    ] {
        let with = |list: String| config.replace("LIST", &list);
        let both = with(format!("['{first}', '{second}']"));
        assert_means(&with(format!("{first},{second}")), &both);
        assert_means(&with(format!("{first}, {second}")), &both);
        let alone = with(format!("['{first}']"));
        assert_means(&with(first.into()), &alone);
        assert_ne!(Config::parse(&both), Config::parse(&alone));
    }
}

#[test]
fn namespaces_are_split_however_they_are_written() {
    for list in [
        "prod,staging",
        "Prod staging",
        "['prod,staging']",
        "[${LIST}]",
    ] {
        let text = format!("cgroups:\n  exclude_namespaces: {list}");
        let config = read(&text, &mut Vec::new()).unwrap();
        let globs = config.cgroups.exclude_namespaces.iter();
        let patterns: Vec<_> = globs.map(|glob| glob.as_str()).collect();
        assert_eq!(patterns, ["prod", "staging"], "{list}");
    }
}

#[test]
fn a_comma_that_may_be_part_of_a_name_stays() {
    assert_means(
        "sessions:\n- watch: '*int, long>*'\n  cgroups: /a,b",
        "sessions: [{watch: ['*int, long>*'], cgroups: ['/a,b']}]",
    );
    let config = assert_warns("sessions: [{watch: ['a,b']}]", "sessions[0].watch");
    assert!(config.sessions().next().unwrap().watch[0].matches("a,b"));
}

#[test]
fn a_closing_slash_excludes_the_whole_tree() {
    let excludes = |glob: &str, path: &str| {
        let config = Config::parse(&format!("cgroups: {{exclude: ['{glob}']}}")).unwrap();
        config.cgroups.exclude.iter().any(|glob| glob.matches(path))
    };
    for path in ["/x", "/x/a", "/x/a/b"] {
        assert!(excludes("/x/", path), "{path}");
    }
    assert!(!excludes("/x/", "/xy") && !excludes("/x/", "/"));
    assert!(excludes("/x", "/x") && !excludes("/x", "/x/a"));
    assert_means("cgroups: {include: /x/}", "cgroups: {include: /x}");
}

#[test]
fn a_word_or_a_lone_mapping_is_a_group_or_session() {
    let ipc_and_cache = "counters: [{preset: ipc}, {preset: cache}]";
    assert_means("counters: [ipc, cache]", ipc_and_cache);
    assert_means("counters: [IPC, {preset: cache}]", ipc_and_cache);
    assert_means("counters:\n  preset: ipc", "counters: [{preset: ipc}]");
    assert_means("sessions: [offcpu]", "sessions: [{kind: offcpu}]");
    assert_means("sessions: {top: 3}", "sessions: [{kind: cpu, top: 3}]");
    for (text, words) in [
        ("\ncounters: [ipc, cycles]", "not one of ipc"),
        ("\nsessions: {}", "write [] for none"),
        ("\nsessions: tscpu", "needs the folder"),
        ("counters:\n  name: a", "either events or a preset"),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(error.contains(words) && error.contains("line 2"), "{error}");
    }
}

#[test]
fn variables_are_read_in_any_spelling_and_place() {
    for node in ["$N", "'$N'", "$(N)", "${N}", "\"${N}\""] {
        assert_means(&format!("node: {node}"), "node: node-7");
    }
    assert_means(
        "otlp: {endpoint: ${EP}}",
        "otlp: {endpoint: 'http://collector:4318'}",
    );
    assert_means(
        "sessions: [{frequency: \"${NUMBER}\", stacks: '${EMPTY:-true}'}]",
        "sessions: [{frequency: 19, stacks: true}]",
    );
}

#[test]
fn every_number_and_boolean_may_come_from_a_variable_in_quotes() {
    for config in [
        "cgroups: {max_switch_rate: VALUE}",
        "limits: {cgroups: VALUE, series: VALUE, new_series_per_hour: VALUE}",
        "counters: [{preset: ipc, cpus: VALUE, processes: VALUE}]",
        "sessions: [{frequency: VALUE, top: VALUE, busiest: VALUE, cpus: [VALUE]}]",
        "sessions: [{kind: memory, period: VALUE, min_latency: VALUE}]",
    ] {
        for value in ["'${NUMBER}'", "${NUMBER}", "${LINE}", "${SIGNED}"] {
            assert_means(
                &config.replace("VALUE", value),
                &config.replace("VALUE", "19"),
            );
        }
    }
    let config = "paused: VALUE
kubernetes: {api: VALUE}
sessions: [{kind: memory, stacks: VALUE, jitter: VALUE}]";
    for value in ["'${EMPTY:-true}'", "'True'"] {
        assert_means(
            &config.replace("VALUE", value),
            &config.replace("VALUE", "true"),
        );
    }
}

#[test]
fn text_that_looks_like_something_else_stays_text() {
    assert_means(
        "cgroups: {namespaces: ${PADDED}}",
        "cgroups: {namespaces: ['010']}",
    );
    let config = "node: 'True'
cgroups: {exclude: '/a[, /]'}
counters: [{name: ' ', events: cs}]";
    let config = Config::parse(config).unwrap();
    assert_eq!(config.node.as_deref(), Some("True"));
    assert!(config.cgroups.exclude[0].matches("/a,"));
    assert_eq!(config.groups().next().unwrap().name(), " ");
}

#[test]
fn a_value_of_the_wrong_shape_is_refused_in_plain_words() {
    for (text, words) in [
        ("cgroups: /a/*", "cgroups: expected keys with values"),
        ("node: [a, b]", "node: expected a single value"),
        ("sessions: [{when: {cpu_model: 8.10}}]", "quote it"),
        ("sessions: [{cpus: -1}]", "is not a CPU"),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_dollar_that_is_no_variable_stays() {
    let config = assert_warns("node: $UNSET", "${NAME}");
    assert_eq!(config.node.as_deref(), Some("$UNSET"));
    let config = assert_warns("\notlp: {headers: {a: Bearer $N}}", "line 2");
    assert_eq!(config.otlp.headers["a"].0, "Bearer $N");
    let mangled = "sessions: [{watch: ['Outer$N', '*$LT$*', '*$$Lambda*']}]";
    assert_means(mangled, mangled);
}

#[test]
fn quotes_change_no_value() {
    assert_means(
        r#"{"paused":"true","limits":{"series":"500"},"sessions":[{"top":"3","cpus":["1"]}]}"#,
        "paused: true\nlimits: {series: 500}\nsessions: [{top: 3, cpus: 1}]",
    );
    for node in ["007", "12", "true", "null"] {
        let config = Config::parse(&format!("node: '{node}'")).unwrap();
        assert_eq!(config.node.as_deref(), Some(node));
    }
}

/// The keys come from the schema, so that a new one is tested too.
#[test]
fn an_empty_value_of_any_key_is_its_default() {
    let schema = schemars::schema_for!(Config).to_value();
    for (section, config) in [
        ("", "{KEY}"),
        ("/$defs/Cgroups", "cgroups: {KEY}"),
        ("/$defs/Kubernetes", "kubernetes: {KEY}"),
        ("/$defs/Limits", "limits: {KEY}"),
        ("/$defs/Otlp", "otlp: {KEY}"),
        ("/$defs/Pyroscope", "pyroscope: {KEY}"),
        ("/$defs/ClientTls", "otlp: {tls: {KEY}}"),
        ("/$defs/Session", "sessions: [{KEY}]"),
        ("/$defs/When", "sessions: [{when: {KEY}}]"),
        ("/$defs/Group", "counters: [{<<: {preset: ipc}, KEY}]"),
    ] {
        let keys = schema.pointer(&format!("{section}/properties"));
        for key in keys.and_then(Value::as_object).unwrap().keys() {
            // A group needs its preset, and `path` has no default.
            if key == "preset" || key == "path" {
                continue;
            }
            for empty in ["${EMPTY}", "'${EMPTY}'", "\"\""] {
                let typed = config.replace("KEY", &format!("{key}: {empty}"));
                assert_means(&typed, &config.replace("KEY", ""));
            }
        }
    }
    assert_means("otlp: {headers: {authorization: ${EMPTY}}}", "");
}

#[test]
fn a_limit_of_zero_series_is_the_default_with_a_warning() {
    let config = assert_warns("limits: {series: 0}", "limits.series");
    assert_eq!(config.limits.series, 50_000);
}

#[test]
fn doubtful_settings_are_accepted_with_a_warning() {
    for (text, words) in [
        ("limits: {cgroups: 0}", "limits.cgroups: 0"),
        ("limits: {new_series_per_hour: 0}", "new_series_per_hour: 0"),
        ("limits: {symbol_memory: 24}", "24 bytes"),
        ("sessions: [{top: 0}]", "sessions[0].top: 0"),
        ("sessions: [{busiest: 0}]", "sessions[0].busiest: 0"),
        ("sessions: [{when: {arch: x86}}]", "when.arch"),
        ("sessions: [{kind: tscpu, path: ''}]", "empty path"),
        ("counters: [{preset: ipc, processes: ['a,b']}]", "processes"),
        ("cgroups: {namespaces: kube-.*}", "can match no namespace"),
        ("cgroups:\n  namespaces:\n    -prod", "\"-prod\""),
        ("cgroups: {exclude: /user.slice}", "\"/user.slice/\""),
        ("\ncgroups: {namespaces: [${EMPTY}]}", "item at line 2"),
        ("node: “a”", "curly quotes"),
        ("debug_dirs: ~/debug", "write ${HOME}"),
    ] {
        assert_warns(text, words);
    }
}

#[test]
fn empty_documents_around_the_settings_are_ignored() {
    for text in [
        "interval: 9s\n---",
        "---\r\ninterval: 9s\r\n--- # end\r\n\r\n# more\r\n",
        "\u{feff}---\n# Source: chart\n---\ninterval: 9s\n...\n---\n",
    ] {
        assert_means(text, "interval: 9s");
    }
    assert!(Config::parse("interval: 9s\n---\nnode: a").is_err());
}

#[test]
fn a_slip_in_yaml_gets_its_remedy_and_line() {
    for (text, remedy) in [
        ("sessions:\n- watch: [*malloc*]", "quote it"),
        ("sessions:\n- watch: [a, *]", "quote it"),
        ("cgroups:\n  include: **/*.scope", "quote it"),
        ("debug_dirs:\n- **/*.scope\n- /a", "quote it"),
        ("\nlisten: [::]:10164", "quote it"),
        ("\nlisten: [::1]:10164\nnode: a", "quote it"),
        ("\nnode: @a", "quote it"),
        ("\ninterval:5s", "add a space"),
        ("\ninterval:5s\n\n# next\nnode: a", "add a space"),
        ("node: a\ninterval:5s\npaused: true", "add a space"),
        ("node: a\ninterval:5s", "add a space"),
        ("cgroups:\n  linger:5s", "add a space"),
        ("sessions:\n- kind:cpu", "add a space"),
        ("\nsessions: [{kind: cpu, top:3}]", "add a space"),
        ("\notlp: {headers: {a:b}}", "add a space"),
        ("cgroups:\n\tlinger: 5s", "not tabs"),
    ] {
        let error = Config::parse(text).unwrap_err();
        let helps = error.starts_with("line 2: ") && error.contains(remedy);
        assert!(helps, "{text:?} gave: {error}");
    }
    let error = Config::parse("counters:\n- name: a\n  events:\n  - cs:z").unwrap_err();
    assert!(!error.contains("add a space"), "{error}");
}

#[test]
fn any_text_is_read_or_refused_without_a_panic() {
    let pieces = &[
        "node: ",
        "sessions: ",
        "${N}",
        "${",
        "$",
        "{",
        "}",
        "[",
        "]",
        ", ",
        "\n",
        "- ",
        "'",
        "\"",
        "é",
        "*",
        ":",
        "---",
        "|",
        "7",
        "&a ",
    ];
    for text in crate::syntax::jumbles(pieces).take(3000) {
        if let Err(reason) = read(&text, &mut Vec::new()) {
            assert!(!reason.is_empty(), "{text:?}");
        }
    }
}
