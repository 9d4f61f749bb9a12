//! The services of `fixtures/runtimes`. A variable names the runtime of each, so that other versions can be tried.

use super::{build, repository};

/// The same service, in one of the languages.
pub struct Service {
    /// The `runtime` label.
    pub runtime: &'static str,
    pub source: &'static str,
    /// All but the mode.
    pub command: Vec<String>,
    /// The function that calls the two between which `split` divides its time, and those two.
    pub caller: &'static str,
    pub heavy: &'static str,
    pub light: &'static str,
}

fn program(variable: &str, default: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| default.into())
}

fn fixture(name: &str) -> String {
    let path = repository("tests/fixtures/runtimes").join(name);
    path.display().to_string()
}

impl Service {
    pub fn java() -> Self {
        let compile = r#"javac --release 11 -d "$out" "$in""#;
        let classes = build("classes", "runtimes/Service.java", compile);
        let java = program("PMUSCOPE_JAVA", "java");
        Self {
            runtime: "jvm",
            source: "Service.java",
            command: vec![java, "-cp".into(), classes, "shop.Service".into()],
            caller: "shop.Service.handle",
            heavy: "shop.Service.heavy",
            light: "shop.Service.light",
        }
    }

    pub fn python() -> Self {
        Self {
            runtime: "python",
            source: "service.py",
            command: vec![
                program("PMUSCOPE_PYTHON", "/usr/bin/python3"),
                fixture("service.py"),
            ],
            caller: "Shop.__call__",
            heavy: "Shop.heavy",
            light: "Shop.light",
        }
    }

    pub fn node() -> Self {
        Self {
            runtime: "node",
            source: "service.js",
            command: vec![program("PMUSCOPE_NODE", "node"), fixture("service.js")],
            caller: "handle",
            heavy: "heavy",
            light: "light",
        }
    }

    /// Gives the runtime an option.
    pub fn with(mut self, option: &str) -> Self {
        self.command.insert(1, option.into());
        self
    }

    pub fn words<'a>(&'a self, mode: &[&'a str]) -> Vec<&'a str> {
        let command = self.command.iter().map(String::as_str);
        command.chain(mode.iter().copied()).collect()
    }

    /// The number of the line of its source that ends in a comment.
    pub fn line_marked(&self, comment: &str) -> usize {
        let source = std::fs::read_to_string(fixture(self.source)).unwrap();
        let is_marked = |line: &str| {
            ["// ", "# "]
                .iter()
                .any(|mark| line.ends_with(&format!("{mark}{comment}")))
        };
        source.lines().position(is_marked).unwrap() + 1
    }
}
