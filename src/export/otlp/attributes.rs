//! Labels and resources as OpenTelemetry's attributes.

use std::collections::BTreeMap;
use std::time::SystemTime;

use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;

use crate::config::AttributeNames;
use crate::export::workloads::service_name;
use crate::identity::Shape;
use crate::model::{NodeNames, Owner};

/// Where the data comes from.
#[derive(Clone, Default)]
pub struct Origin {
    pub node: NodeNames,
    /// The agent's, which tells two on one node apart.
    pub port: u16,
    /// Those that the standard variables set.
    pub attributes: BTreeMap<String, String>,
}

pub(super) fn unix_nanoseconds(time: SystemTime) -> u64 {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

pub(super) fn scope() -> InstrumentationScope {
    InstrumentationScope {
        name: "pmuscope".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..InstrumentationScope::default()
    }
}

fn key_value(key: &str, value: any_value::Value) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..KeyValue::default()
    }
}

pub(super) fn attribute(key: &str, value: &str) -> KeyValue {
    key_value(key, any_value::Value::StringValue(value.into()))
}

/// A label's name in the semantic conventions.
fn semantic_name(label: &str, is_in_pod: bool) -> &str {
    match label {
        "node" => "k8s.node.name",
        "namespace" => "k8s.namespace.name",
        "pod" => "k8s.pod.name",
        "container" if is_in_pod => "k8s.container.name",
        "container" => "container.id",
        "cgroup" => "process.linux.cgroup",
        "cpu" => "cpu.logical_number",
        "function" => "code.function.name",
        other => other,
    }
}

/// A label under the name, and with the type, that the semantic conventions give it.
pub(super) fn semantic_attribute(label: &str, value: &str, is_in_pod: bool) -> KeyValue {
    let name = semantic_name(label, is_in_pod);
    if label == "cpu"
        && let Ok(number) = value.parse()
    {
        return key_value(name, any_value::Value::IntValue(number));
    }
    attribute(name, value)
}

#[derive(Default)]
struct Attributes(BTreeMap<String, String>);

impl Attributes {
    fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.into(), value.into());
    }

    fn set_if_known(&mut self, key: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    fn into_resource(self) -> Resource {
        let pairs = self.0.iter();
        Resource {
            attributes: pairs.map(|(key, value)| attribute(key, value)).collect(),
            ..Resource::default()
        }
    }
}

impl Origin {
    fn host(&self) -> Attributes {
        let mut attributes = Attributes::default();
        attributes.set("host.name", &self.node.host);
        let arch = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        attributes.set("host.arch", arch);
        attributes.set_if_known("k8s.node.name", self.node.kubernetes.as_deref());
        attributes
    }

    /// That of metrics. Some stores make a label of each attribute, so those of the host come only with `semconv`.
    pub(super) fn agent_resource(&self, names: AttributeNames) -> Resource {
        let mut attributes = match names {
            AttributeNames::Semconv => self.host(),
            AttributeNames::Prometheus => Attributes::default(),
        };
        attributes.set("service.name", "pmuscope");
        attributes.set("service.version", env!("CARGO_PKG_VERSION"));
        let instance = format!("{}:{}", self.node.label, self.port);
        attributes.set("service.instance.id", &instance);
        let telemetry = opentelemetry_sdk::Resource::builder_empty()
            .with_detector(Box::new(TelemetryResourceDetector))
            .build();
        for (key, value) in telemetry.iter() {
            attributes.set(key.as_str(), &value.as_str());
        }
        attributes.0.extend(self.attributes.clone());
        attributes.into_resource()
    }

    /// That of a profile. The service is the workload, and not the agent that the variables describe.
    pub(super) fn workload_resource(&self, workload: Option<&Owner>) -> Resource {
        let mut attributes = self.host();
        for (key, value) in &self.attributes {
            if !key.starts_with("service.") {
                attributes.set(key, value);
            }
        }
        attributes.set("service.name", service_name(workload));
        let Some(owner) = workload else {
            return attributes.into_resource();
        };
        let is_in_pod = owner.labels.get("pod").is_some();
        for (label, value) in owner.labels.iter() {
            match label {
                "cgroup_kind" | "workload" => {}
                "revision" => attributes.set("service.version", value),
                _ => attributes.set(semantic_name(label, is_in_pod), value),
            }
        }
        attributes.set_if_known("service.namespace", owner.labels.get("namespace"));
        let shape = Shape::of(&owner.path);
        attributes.set_if_known("k8s.pod.uid", shape.pod_uid.as_deref());
        attributes.set_if_known("container.id", shape.container_id);
        attributes.into_resource()
    }
}
