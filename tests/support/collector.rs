//! An OTLP receiver over HTTP that answers as a test tells it to.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{NumberDataPoint, metric::Data, number_data_point};
use parking_lot::Mutex;
use prost::Message;
use rustix::net::sockopt::set_socket_linger;

use super::http::{Request, response, serve};
use super::{Metrics, Sample};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    /// It takes the request, but for this many points.
    Taken(i64),
    /// A status line's code, with more header lines.
    Refused(u16, &'static str),
    /// A status, a content type and a body.
    Saying(u16, &'static str, &'static [u8]),
    Hang,
    Reset,
    Junk,
}

#[derive(Clone)]
pub struct Received {
    pub time: Instant,
    /// The request line and the headers, in lower case.
    pub head: String,
    pub request: ExportMetricsServiceRequest,
    pub reply: Reply,
}

pub fn pairs(attributes: &[KeyValue]) -> std::collections::BTreeMap<String, String> {
    let text = |pair: &KeyValue| match pair.value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        other => format!("{other:?}"),
    };
    attributes
        .iter()
        .map(|pair| (pair.key.clone(), text(pair)))
        .collect()
}

impl Received {
    pub fn resource(&self) -> std::collections::BTreeMap<String, String> {
        pairs(
            &self.request.resource_metrics[0]
                .resource
                .as_ref()
                .unwrap()
                .attributes,
        )
    }

    /// The points of sums and gauges, with the names that Prometheus would give them.
    pub fn points(&self) -> Vec<(Sample, &NumberDataPoint)> {
        let metrics = self
            .request
            .resource_metrics
            .iter()
            .flat_map(|resource| &resource.scope_metrics)
            .flat_map(|scope| &scope.metrics);
        let mut found = Vec::new();
        for metric in metrics {
            let (suffix, points) = match &metric.data {
                Some(Data::Sum(sum)) => ("_total", &sum.data_points),
                Some(Data::Gauge(gauge)) => ("", &gauge.data_points),
                _ => continue,
            };
            for point in points {
                let Some(number_data_point::Value::AsDouble(value)) = point.value else {
                    panic!("{point:?}")
                };
                found.push((
                    Sample {
                        name: format!("{}{suffix}", metric.name),
                        labels: pairs(&point.attributes),
                        value,
                    },
                    point,
                ));
            }
        }
        found
    }
}

#[derive(Default)]
pub struct State {
    /// The next replies. After them comes `usual`, or else success.
    pub script: VecDeque<Reply>,
    pub usual: Option<Reply>,
    /// A larger body is refused with 413.
    pub max_size: Option<usize>,
    /// A request with an older point is refused with this status.
    pub max_age: Option<(Duration, u16)>,
    /// While set, requests are taken but their answers wait.
    pub holds_answers: bool,
    pub received: Vec<Received>,
}

impl State {
    fn refusal(&self, received: &Received, size: usize) -> Option<Reply> {
        if self.max_size.is_some_and(|max_size| size > max_size) {
            return Some(Reply::Refused(413, ""));
        }
        let (max_age, status) = self.max_age?;
        let oldest = (SystemTime::UNIX_EPOCH.elapsed().unwrap() - max_age).as_nanos() as u64;
        let points = received.points();
        if points
            .iter()
            .any(|(_, point)| point.time_unix_nano < oldest)
        {
            return Some(Reply::Refused(status, ""));
        }
        None
    }
}

pub struct Collector {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

/// Answers one request. `None` ends the connection.
fn answer(request: Request, stream: &mut TcpStream, state: &Mutex<State>) -> Option<()> {
    let Request { head, mut body } = request;
    let mut locked = state.lock();
    let reply = locked
        .script
        .pop_front()
        .or(locked.usual)
        .unwrap_or(Reply::Taken(0));
    let mut received = Received {
        time: Instant::now(),
        head,
        request: Message::decode(&*body).unwrap(),
        reply,
    };
    let reply = locked.refusal(&received, body.len()).unwrap_or(reply);
    received.reply = reply;
    locked.received.push(received);
    drop(locked);
    while state.lock().holds_answers {
        super::pause(10);
    }
    let answer = match reply {
        Reply::Taken(rejected_data_points) => {
            let partial_success = Some(ExportMetricsPartialSuccess {
                rejected_data_points,
                error_message: String::new(),
            });
            let body = ExportMetricsServiceResponse { partial_success }.encode_to_vec();
            [
                format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).into_bytes(),
                body,
            ]
            .concat()
        }
        Reply::Refused(status, headers) => {
            format!("HTTP/1.1 {status} No\r\n{headers}content-length: 0\r\n\r\n").into_bytes()
        }
        Reply::Saying(status, content_type, body) => response(status, content_type, body),
        Reply::Junk => b"\x00\xff junk\r\n\r\n".to_vec(),
        Reply::Hang => {
            let _ = stream.read_to_end(&mut body);
            return None;
        }
        Reply::Reset => {
            // Closing a socket that may not linger resets it.
            let _ = set_socket_linger(&*stream, Some(Duration::ZERO));
            return None;
        }
    };
    stream.write_all(&answer).ok()
}

impl Collector {
    pub fn start(script: &[Reply]) -> Self {
        Self::on(0, script)
    }

    pub fn on(port: u16, script: &[Reply]) -> Self {
        let state = Arc::new(Mutex::new(State {
            script: script.iter().copied().collect(),
            ..State::default()
        }));
        let shared = state.clone();
        let url = serve(port, move |request, stream| {
            answer(request, stream, &shared)
        });
        Self { url, state }
    }

    #[track_caller]
    pub fn wait_for(&self, requests: usize) -> Vec<Received> {
        super::until("pushes", || self.state.lock().received.len() >= requests);
        self.state.lock().received.clone()
    }

    /// Every point of the requests that were taken, but for stale markers, the oldest first.
    pub fn taken(&self) -> Metrics {
        let received = self.state.lock().received.clone();
        let points = received
            .iter()
            .filter(|one| matches!(one.reply, Reply::Taken(_)))
            .flat_map(Received::points);
        Metrics::new(
            points
                .filter(|(_, point)| point.flags == 0)
                .map(|(sample, _)| sample)
                .collect(),
        )
    }
}
