from draftlane.cli.main import main

raise SystemExit(main())
