//! Serves the page on the loopback interface, and trades jobs for its reports.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(180);

pub struct Server {
    pub address: String,
    reports: Receiver<Report>,
    /// The request that the next job answers.
    waiting: Option<TcpStream>,
}

struct Report {
    failed: bool,
    body: Vec<u8>,
    stream: TcpStream,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = format!("http://{}/", listener.local_addr().unwrap());
        let (sender, reports) = channel();
        thread::spawn(move || {
            // A browser opens connections that it may never use.
            for stream in listener.incoming().flatten() {
                let sender = sender.clone();
                thread::spawn(move || serve(stream, &sender));
            }
        });
        Self { address, reports, waiting: None }
    }

    /// The page's next report, or why there is none.
    pub fn receive(&mut self) -> Result<Vec<u8>, String> {
        let report = self.reports.recv_timeout(PATIENCE).map_err(|_| "the page is silent")?;
        self.waiting = Some(report.stream);
        if report.failed {
            Err(String::from_utf8_lossy(&report.body).into())
        } else {
            Ok(report.body)
        }
    }

    pub fn send(&mut self, job: &[u8]) {
        let stream = self.waiting.take().expect("the page has reported");
        respond(stream, "application/octet-stream", job).unwrap();
    }
}

fn serve(stream: TcpStream, reports: &Sender<Report>) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    while reader.read_line(&mut head)? > "\r\n".len() {}
    let head = head.to_lowercase();
    if !head.starts_with("post") {
        return respond(stream, "text/html", include_bytes!("page.html"));
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let report = Report { failed: head.starts_with("post /failed"), body, stream };
    reports.send(report).map_err(io::Error::other)
}

fn respond(mut stream: TcpStream, kind: &str, body: &[u8]) -> io::Result<()> {
    let fields = format!("Content-Type: {kind}\r\nContent-Length: {}", body.len());
    stream.write_all(
        format!("HTTP/1.1 200 OK\r\n{fields}\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    stream.write_all(body)
}
