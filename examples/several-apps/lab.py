"""A Gradio app, with state, a stream of results, files and a slow event."""

import sys
import time
from pathlib import Path

import gradio as gr


def count(clicks):
    return clicks + 1, f"{clicks + 1} clicks"


def tick():
    for number in range(1, 601):
        yield f"tick {number}"
        time.sleep(0.2)


def reverse(upload):
    result = Path(upload).with_name("reversed.bin")
    result.write_bytes(Path(upload).read_bytes()[::-1])
    return str(result)


def think():
    time.sleep(6)
    return "thought it over"


with gr.Blocks(analytics_enabled=False) as lab:
    clicks, answer = gr.State(0), gr.Textbox(label="Answer")
    gr.Button("Count").click(count, clicks, [clicks, answer])
    # Outside Gradio's queue, this is one request that stays silent until it is done.
    gr.Button("Think").click(think, None, answer, queue=False)
    gr.Button("Tick").click(tick, None, gr.Textbox(label="Ticks"))
    upload = gr.File(label="A file")
    upload.upload(reverse, upload, gr.File(label="Reversed"))

if __name__ == "__main__":
    lab.launch(
        server_name="127.0.0.1",
        server_port=int(sys.argv[1]),
        root_path="/lab",  # for the URLs that Gradio puts in its responses
        theme=gr.themes.Base(font=["system-ui"], font_mono=["monospace"]),
        share=False,
        ssr_mode=False,
    )
