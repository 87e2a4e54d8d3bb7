from stickylb.cli.main import main

main(prog_name="stickylb")
