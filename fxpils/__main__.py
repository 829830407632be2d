from fxpils.cli.commands import run

run()
