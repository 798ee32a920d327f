"""A small server on loopback that answers as ComfyUI does, and fails where a test tells it to."""

import http.server
import json
import threading
import urllib.parse
from collections import defaultdict
from email.parser import BytesParser
from email.policy import HTTP

CONTENT = b"frames" * 1000
ANY_SEED = ["INT", {"min": 0, "max": 2**64 - 1}]


def declaration(*outputs, **inputs):
    return {"input": {"required": inputs}, "output": outputs}


NODES = {
    "UNETLoader": declaration("MODEL", unet_name=[["wan/high.safetensors", "ltx\\dev.safetensors"]]),
    "LoraLoader": declaration("MODEL", model=["MODEL"], lora_name=[["wan/style.safetensors"]]),
    "AttentionPatch": declaration("MODEL", model=["MODEL"], mode=[["auto"]], sparsity=["FLOAT", {"default": 0.8}]),
    "KSampler": declaration("LATENT", model=["MODEL"], seed=ANY_SEED, steps=["INT", {"max": 10_000}]),
    "CFGGuider": declaration("GUIDER", model=["MODEL"]),
    "AddNoise": declaration("LATENT", model=["MODEL"]),
    "ExpandsIntoAnything": declaration("*", model=["MODEL"], positive=["CONDITIONING"]),
    "ShowModel": declaration(model=["MODEL"]),
    "BasicScheduler": declaration("SIGMAS", model=["MODEL"], steps=["INT"]),
    "PrimitiveInt": declaration("INT", value=ANY_SEED),
    "CLIPTextEncode": declaration("CONDITIONING", text=["STRING", {"multiline": True, "dynamicPrompts": True}]),
    "LoadImage": declaration("IMAGE", image=[["example.png"], {"image_upload": True}]),
    "VHS_LoadVideo": declaration("IMAGE", video=[[]]),
    "Save": declaration(filename_prefix=["STRING"]) | {"output_node": True},
}


class MockComfyUI(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = defaultdict(list)
        """By route, what its next requests get: a status, the name of a method of the handler, or None for no fault."""
        self.posted = defaultdict(list)
        self.requests = []
        """Each one's path and headers."""
        self.elsewhere = None
        """Where the fault "redirect" leads."""
        self.uploads = {}
        self.files = ["a.mp4"]
        self.shown = {}
        """What the output node shows beside its files."""
        self.messages = []
        self.finishes = True
        self.is_waited_on = threading.Event()
        self.is_closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return [body["prompt"] for body in self.posted["prompt"]]

    def answer(self, route, rest, body):
        ids = [request["prompt_id"] for request in self.posted["prompt"]]
        match route:
            case "object_info":
                return {name: node for name, node in NODES.items() if rest in ("", name)}
            case "prompt":
                return {"prompt_id": body["prompt_id"], "node_errors": {}}
            case "queue" | "interrupt":
                return {"queue_running": [] if self.finishes else [[0, ids[-1]]], "queue_pending": []}
            case "history":
                self.is_waited_on.set()
                files = [{"filename": name, "subfolder": "", "type": "output"} for name in self.files]
                entry = {"outputs": {"9": {"images": files, **self.shown}}, "status": {"messages": self.messages}}
                return {rest: entry} if self.finishes and rest in ids else {}
            case "upload":
                (part,) = body.iter_parts()
                self.uploads[part.get_filename()] = part.get_payload(decode=True)
                return {"name": f"stored {part.get_filename()}", "subfolder": ""}
            case "view":
                return CONTENT
        return None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.handle_route(None)

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get_content_type() == "application/json":
            self.handle_route(json.loads(data))
        else:
            self.handle_route(BytesParser(policy=HTTP).parsebytes(self.headers.as_bytes() + data))

    def handle_route(self, body):
        route, _, rest = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)[1:].partition("/")
        self.server.requests.append((self.path, self.headers))
        faults = self.server.faults[route]
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            self.send_error(fault)
            return
        if fault == "redirect":
            self.send_response(302)
            self.send_header("Location", self.server.elsewhere + self.path)
            self.end_headers()
            return
        if body is not None:
            self.server.posted[route].append(body)
        answer = self.server.answer(route, rest, body)
        if answer is None:
            self.send_error(404)
        else:
            getattr(self, fault or "whole")(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def send(self, header, value, data):
        self.send_response(200)
        self.send_header(header, value)
        self.end_headers()
        self.wfile.write(data)

    def whole(self, data):
        self.send("Content-Length", len(data), data)

    def cut(self, data):
        self.send("Content-Length", len(data), data[: len(data) // 2])

    def cut_between_chunks(self, data):
        self.send("Transfer-Encoding", "chunked", b"3\r\n" + data[:3] + b"\r\n")

    def die(self, data):
        self.server.shutdown()
        self.server.socket.close()
        self.cut(data)

    def stall(self, data):
        self.cut(data)
        self.server.is_closing.wait()

    def hang_up(self, data):
        self.close_connection = True

    def web_page(self, data):
        self.whole(b"<html>Reconnecting</html>")

    def log_message(self, *_):
        pass


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def saving(nodes):
    """With an output that needs all of them."""
    return nodes | {"save": node("Save", **{f"from {node_id}": [node_id, 0] for node_id in nodes})}


def sampling(**more):
    loader = node("UNETLoader", unet_name="wan/high.safetensors")
    return {"1": loader, "2": node("KSampler", model=["1", 0], seed=5, steps=4), **more}
