from raytrain.cli.app import main

main()
