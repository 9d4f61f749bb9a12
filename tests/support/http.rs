//! The least of an HTTP server that a receiver needs.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

pub struct Request {
    /// The request line and the headers, in lower case.
    pub head: String,
    /// After any gzip is undone.
    pub body: Vec<u8>,
}

pub fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes)
        .read_to_end(&mut plain)
        .unwrap();
    plain
}

pub fn response(status: u16, content_type: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\ncontent-type: {content_type}\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

fn read_request(stream: &mut BufReader<TcpStream>) -> Option<Request> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        stream.read_line(&mut head).ok().filter(|len| *len > 0)?;
    }
    let head = head.to_lowercase();
    let mut body = Vec::new();
    if head.contains("content-length:") {
        body.resize(super::figure(&head, "content-length:") as usize, 0);
        stream.read_exact(&mut body).ok()?;
    }
    if head.contains("content-encoding: gzip") {
        body = gunzip(&body);
    }
    Some(Request { head, body })
}

/// Returns the server's URL. `answer` ends a connection by returning `None`.
pub fn serve(
    port: u16,
    answer: impl Fn(Request, &mut TcpStream) -> Option<()> + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = Arc::new(answer);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut stream = BufReader::new(stream);
            let answer = answer.clone();
            std::thread::spawn(move || {
                while let Some(request) = read_request(&mut stream)
                    && answer(request, stream.get_mut()).is_some()
                {}
            });
        }
    });
    url
}
