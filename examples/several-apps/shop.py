"""A plain Flask app, which knows nothing of the balancer, its TLS or the prefix.

The balancer mends the Location of a redirect, but not a page. So the links here are relative.
"""

import secrets
import sys
import time

from flask import Flask, redirect, render_template_string, request, session, url_for

app = Flask(__name__)
app.secret_key = secrets.token_bytes()


@app.get("/")
def home():
    return '<h1>The shop</h1> <a href="account">Account</a> <a href="report">Report</a>'


@app.route("/login", methods=["GET", "POST"])
def login():
    if request.method == "GET":
        return '<form method="post"><label>Name <input name="name"></label><button>Log in</button>'
    session["name"] = request.form["name"]
    return redirect(url_for("account"))


@app.get("/account/")  # Flask redirects /account here, with a whole http:// URL.
def account():
    if "name" not in session:
        return redirect(url_for("login"))
    return render_template_string("<h1>Hello, {{ session.name }}</h1>")


@app.get("/report")
def report():
    time.sleep(6)
    return "<h1>The report</h1>"


@app.get("/admin")
def admin():
    return render_template_string("<h1>Admin, for {{ request.headers['X-Real-IP'] }}</h1>")


if __name__ == "__main__":
    app.run("127.0.0.1", int(sys.argv[1]))
