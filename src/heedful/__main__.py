from heedful._cli import main

raise SystemExit(main())
