//! The built binary as a server, and a client for it.

use std::cell::RefCell;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{Metrics, Process, binary, eventually, folder, text, until, write};

/// Every scrape through it checks that no counter has fallen since the one before.
pub struct Endpoint {
    pub url: String,
    last: RefCell<Metrics>,
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Vec<u8>,
}

impl Endpoint {
    pub fn new(url: String) -> Self {
        Self {
            url,
            last: RefCell::default(),
        }
    }

    pub fn address(&self) -> &str {
        self.url.split("//").last().unwrap()
    }

    pub fn try_get(&self, path: &str, headers: &[(&str, &str)]) -> Result<Answer, ureq::Error> {
        let request = headers.iter().fold(
            ureq::get(format!("{}{path}", self.url)),
            |request, (key, value)| request.header(*key, *value),
        );
        let (head, mut body) = request
            .config()
            .http_status_as_error(false)
            .proxy(None)
            .build()
            .call()?
            .into_parts();
        Ok(Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.with_config().limit(u64::MAX).read_to_vec()?,
        })
    }

    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> Answer {
        self.try_get(path, headers).unwrap()
    }

    #[track_caller]
    pub fn text(&self, path: &str) -> String {
        let answer = self.get(path, &[]);
        assert_eq!(answer.status, 200, "{path}: {}", text(&answer.body));
        text(&answer.body)
    }

    pub fn wait_for(&self, path: &str) {
        until(path, || {
            self.try_get(path, &[])
                .is_ok_and(|answer| answer.status == 200)
        });
    }

    #[track_caller]
    pub fn scrape(&self) -> Metrics {
        let metrics = Metrics::parse(&self.text("/metrics"));
        metrics.assert_no_counter_fell_since(&self.last.replace(metrics.clone()));
        metrics
    }

    /// A scrape that cannot share an earlier one's reading.
    #[track_caller]
    pub fn fresh(&self) -> Metrics {
        super::pause(300);
        self.scrape()
    }

    #[track_caller]
    pub fn scrape_until(&self, what: &str, holds: impl Fn(&Metrics) -> bool) -> Metrics {
        eventually(what, || {
            Some(self.scrape())
                .filter(&holds)
                .ok_or_else(|| self.text("/metrics") + &self.text("/status.json"))
        })
    }

    /// Waits until a session has published all that has happened so far.
    #[track_caller]
    pub fn after_run(&self, session: &str) -> Metrics {
        let before = self.fresh().runs(session);
        self.scrape_until("a run to end", |metrics| {
            metrics.runs(session) > before + 1.0
        })
    }

    /// The causes and remedies of all sources' problems.
    pub fn problems(&self) -> String {
        serde_json::from_str::<serde_json::Value>(&self.text("/status.json")).unwrap()["sources"]
            .to_string()
    }
}

/// How to start the binary.
#[derive(Default)]
pub struct Launch<'a> {
    pub config: &'a str,
    /// A command that ends by executing its last arguments.
    pub prefix: &'a [&'a str],
    pub arguments: &'a [&'a str],
    pub variables: &'a [(&'a str, &'a str)],
}

pub struct Agent {
    pub process: Process,
    pub endpoint: Endpoint,
    pub folder: tempfile::TempDir,
}

impl std::ops::Deref for Agent {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Launch<'_> {
    /// A prefix that mounts tracefs, in a namespace of its own.
    pub const TRACEFS: &'static [&'static str] = &[
        "unshare",
        "--mount",
        "sh",
        "-ec",
        "[ -d /sys/kernel/tracing/events ] || mount -t tracefs none /sys/kernel/tracing; exec \"$@\"",
        "sh",
    ];

    pub fn start(self) -> Agent {
        let (folder, binary) = (folder(), binary());
        let (config, log) = (
            write(folder.path().join("config.yaml"), self.config),
            folder.path().join("log"),
        );
        let words = [
            self.prefix,
            &[&binary],
            self.arguments,
            &["--config", &config, "--listen", "127.0.0.1:0"],
        ]
        .concat();
        let mut command = Command::new(words[0]);
        std::env::vars()
            .filter(|(name, _)| {
                name.starts_with("OTEL_") || name.to_lowercase().ends_with("_proxy")
            })
            .for_each(|(name, _)| _ = command.env_remove(name));
        command
            .args(&words[1..])
            .envs(self.variables.iter().copied())
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log).unwrap());
        let mut process = Process::of(&mut command);
        let port: String = eventually("the agent to listen", || {
            let log = std::fs::read_to_string(&log).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "{log}");
            let line = log
                .split_inclusive('\n')
                .find(|line| line.contains("listening on") && line.ends_with('\n'));
            line.map(|line| {
                line.split("127.0.0.1:")
                    .last()
                    .unwrap()
                    .chars()
                    .take_while(char::is_ascii_digit)
                    .collect()
            })
            .ok_or(log.clone())
        });
        let agent = Agent {
            process,
            endpoint: Endpoint::new(format!("http://127.0.0.1:{port}")),
            folder,
        };
        agent.wait_for("/readyz");
        agent
    }
}

impl Agent {
    pub fn start(config: &str) -> Self {
        Launch {
            config,
            ..Launch::default()
        }
        .start()
    }

    pub fn traced(config: &str) -> Self {
        Launch {
            config,
            prefix: Launch::TRACEFS,
            ..Launch::default()
        }
        .start()
    }

    pub fn replaying(path: &str, config: &str) -> Self {
        Launch {
            config,
            arguments: &["replay", path],
            ..Launch::default()
        }
        .start()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Writes a new config, and waits until it is taken or refused.
    pub fn reload(&self, config: &str) {
        let answers = || self.log().matches("config").count();
        let before = answers();
        write(self.folder.path().join("config.yaml"), config);
        self.process.signal(Signal::HUP);
        until("the reload", || answers() > before);
    }

    /// Sends SIGTERM, and returns the exit status.
    pub fn stop(&mut self) -> Option<i32> {
        self.process.signal(Signal::TERM);
        self.process.0.wait().unwrap().code()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent's log:\n{}", self.log());
        }
    }
}
