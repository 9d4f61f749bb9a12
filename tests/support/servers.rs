//! A distribution's own servers, each under load.

use std::net::TcpStream;

use super::{Cgroup, Process, folder, free_port, until, write};

const PHP_WORK: &str = r#"
function rows($count) { return array_map(fn($id) => ['id' => $id, 'name' => md5("$id")], range(1, $count)); }
for (;;) {
    $rows = json_decode(json_encode(rows(2000)), true);
    usort($rows, fn($one, $other) => strcmp($one['name'], $other['name']));
    str_replace('a', 'b', implode(',', array_column($rows, 'name')));
}"#;

/// The fields end in their order, the load first.
pub struct Server {
    _load: Option<Process>,
    pub process: Process,
    _folder: tempfile::TempDir,
}

fn wait_for(port: u16) {
    until("the server", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
}

impl Server {
    pub fn redis(cgroup: &Cgroup) -> Self {
        let (folder, port) = (folder(), free_port());
        let place = folder.path().display();
        let config = format!("bind 127.0.0.1\nport {port}\nsave ''\ndir {place}\nlogfile log\n");
        let process = cgroup.start(&["redis-server", &write(folder.path().join("config"), config)]);
        wait_for(port);
        let load = format!(
            "redis-benchmark -h 127.0.0.1 -p {port} -l -n 5000 -P 8 -r 10000 -t set,get,lpush,lpop,zadd,hset"
        );
        Self {
            _load: Some(Process::quiet(&Vec::from_iter(load.split(' ')))),
            process,
            _folder: folder,
        }
    }

    pub fn nginx(cgroup: &Cgroup) -> Self {
        let (folder, port) = (folder(), free_port());
        let place = folder.path().display().to_string();
        write(
            folder.path().join("index.html"),
            "<p>Hello</p>\n".repeat(100),
        );
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary
            .map(|name| format!("{name}_temp_path {place};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid {place}/pid; events {{}}
             http {{ access_log /dev/null; {temporary} server {{ listen 127.0.0.1:{port}; root {place}; }} }}"
        );
        let config = write(folder.path().join("config"), config);
        let process = cgroup.start(&["nginx", "-e", "stderr", "-p", &place, "-c", &config]);
        wait_for(port);
        let url = format!("http://127.0.0.1:{port}/");
        Self {
            _load: Some(Process::quiet(&["wrk", "-t1", "-c16", "-d600", &url])),
            process,
            _folder: folder,
        }
    }

    pub fn php(cgroup: &Cgroup) -> Self {
        Self {
            _load: None,
            process: cgroup.start(&["php", "-r", PHP_WORK]),
            _folder: folder(),
        }
    }
}
