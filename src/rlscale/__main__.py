from rlscale.cli.main import main

raise SystemExit(main())
